"""Loading models, and predicting images and whole slides."""
