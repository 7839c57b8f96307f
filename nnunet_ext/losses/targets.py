"""Targets are (batch, 1, height, width) class numbers. `IGNORED` marks pixels that count nowhere.

Soft labels are (batch, classes, height, width) shares of each pixel. What they lack of a sum of 1 counts nowhere.
"""

IGNORED = -1
