"""Says in words what was done to make and score a model: for `methods.md` and for model cards."""
