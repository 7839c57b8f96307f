"""`distill`: a small, fast model that learns the labels of a larger one."""
