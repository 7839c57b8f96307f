"""Each option is declared once, in a model. Commands, functions and their reference are made from those models."""
