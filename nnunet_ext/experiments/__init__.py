"""Runs whole experiments through nnU-Net's own commands."""
