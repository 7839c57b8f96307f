"""The labels that are no ordinary class, as nnU-Net and our datasets name them."""

from collections.abc import Mapping

BACKGROUND_NAME = "background"
IGNORE_NAME = "ignore"
BORDER_NAME = "border"
# With background and the ignore label, as many as nnU-Net keeps in a signed byte.
MAX_CLASSES = 126


def class_names(labels: Mapping[str, int], has_borders: bool) -> list[str]:
    """The real classes in the order of their labels, without background."""
    names = [name for name in sorted(labels, key=labels.__getitem__)[1:] if name != IGNORE_NAME]
    return names[: len(names) // 2] if has_borders else names
