"""Recipes as plans keep them, with every key spelt out, also those that release 0.1.0 wrote."""

from collections.abc import Mapping
from typing import Any

from nnunet_ext.recipes.loading import validated
from nnunet_ext.recipes.schema import Recipe

_ADDED_AFTER_FIRST_RELEASE = ("zoom", "free_rotation", "blur", "noise", "jpeg")


def read_stored(keys: Mapping[str, Any], source: str) -> Recipe:
    """A stored recipe of any release. Augmentations that did not exist when it was stored stay off."""
    # Every format since that of 0.1.0 has this key.
    if "has_first_defaults" not in keys:
        switched_off = {f"{name}_probability": 0.0 for name in _ADDED_AFTER_FIRST_RELEASE}
        keys = {**keys, "has_first_defaults": True, "augmentation": switched_off | keys.get("augmentation", {})}
    return validated(keys, source, Recipe)
