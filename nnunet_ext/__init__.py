"""H&E histology for stock nnU-Net v2."""
