"""Targets are (batch, 1, height, width) class numbers. `IGNORED` marks pixels that count nowhere."""

IGNORED = -1
