"""Turns cohorts into nnU-Net raw datasets."""
