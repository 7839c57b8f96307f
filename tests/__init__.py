"""A regular package, since some releases of MONAI install one named `tests` that would hide a plain folder."""
