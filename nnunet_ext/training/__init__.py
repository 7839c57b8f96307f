"""`plan`, `run`, `tune`, `measure` and `distill`: training through nnU-Net's own commands."""
