"""The local slide viewer. It needs no torch."""
