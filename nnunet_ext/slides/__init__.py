"""Slides and their annotations. Nothing here imports torch."""
