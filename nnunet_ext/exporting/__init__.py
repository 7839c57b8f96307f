"""`export`: a model to hand over, with its card and perhaps a package for QuPath."""
