"""From labels to objects: the split at borders, the clean-up, outlines and measurements. No torch."""
