"""HT-Net, the head and tail network."""
