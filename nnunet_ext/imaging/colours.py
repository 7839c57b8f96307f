"""The colour of each class: the one that it was drawn in, or one that colour-blind readers can tell apart."""

import re
from collections.abc import Mapping

from nnunet_ext.imaging.label_names import IGNORE_NAME

Colour = tuple[int, int, int]
# Okabe and Ito's palette, with the colours that stand out best from H&E first.
_CLASS_COLOURS = [(240, 228, 66), (86, 180, 233), (0, 158, 115), (230, 159, 0), (0, 114, 178), (213, 94, 0)]
IGNORED_COLOUR = (110, 110, 110)
ERROR_COLOURS = {"false positive": (230, 159, 0), "false negative": (0, 114, 178), "wrong class": (204, 121, 167)}


def label_colours(labels: Mapping[str, int], drawn: Mapping[str, Colour] | None = None) -> dict[int, Colour]:
    """The colour of each label but background.

    `drawn` has the colours that some classes were annotated in. No two classes share one of those.
    """
    drawn = {name: (red, green, blue) for name, (red, green, blue) in (drawn or {}).items()}
    spare = [colour for colour in _CLASS_COLOURS if colour not in drawn.values()] or _CLASS_COLOURS
    return {
        label: IGNORED_COLOUR if name == IGNORE_NAME else drawn.get(name, spare[(label - 1) % len(spare)])
        for name, label in labels.items()
        if label
    }


def as_colour(stated: object) -> Colour | None:
    """A colour from #rrggbb, a packed number or a list. An odd one is no reason to refuse a file, and gives None."""
    match stated:
        case str() if re.fullmatch("#[0-9A-Fa-f]{6}", stated):
            return as_colour(int(stated[1:], 16))
        case int():
            return stated >> 16 & 255, stated >> 8 & 255, stated & 255
        case [int(red), int(green), int(blue), *_] if all(0 <= each <= 255 for each in (red, green, blue)):
            return red, green, blue
    return None
