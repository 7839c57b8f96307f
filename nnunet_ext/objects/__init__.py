"""Objects in masks: their sizes, their borders, and the clean-up of predicted ones. No torch."""
