"""`nnunet-ext tune`: searches a recipe's learning rate and loss weights with Optuna."""
