"""nnU-Net trainers that follow a recipe."""
