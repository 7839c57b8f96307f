"""Pretrained encoders: how each is built, and how its weights are found and checked."""
