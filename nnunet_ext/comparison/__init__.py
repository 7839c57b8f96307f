"""`report` and `evaluate`: scores models and masks, and compares them."""
