"""The colour of each class: the one that it was drawn in, or one that H&E lacks."""

import math
import re
from collections.abc import Collection, Mapping

from nnunet_ext.imaging.label_names import IGNORE_NAME

Colour = tuple[int, int, int]
# Far from H&E and from each other, also to colour-blind readers. `tests/imaging/test_colours.py` has the distances.
_CLASS_COLOURS = [
    (0, 200, 0),
    (0, 230, 255),
    (255, 255, 0),
    (125, 70, 0),
    (0, 70, 100),
    (70, 150, 255),
    (125, 125, 0),
    (200, 255, 200),
    (175, 125, 100),
    (70, 100, 70),
]
IGNORED_COLOUR = (110, 110, 110)
ERROR_COLOURS = {"false positive": (255, 100, 0), "false negative": (0, 125, 125), "wrong class": (50, 45, 0)}
# In levels of RGB. A colour of ours that is nearer to a drawn one could be taken for it.
_MIN_DISTANCE = 100


def label_colours(labels: Mapping[str, int], drawn: Mapping[str, Colour] | None = None) -> dict[int, Colour]:
    """The colour of each label but background. It does not depend on the higher labels that were not drawn.

    `drawn` has the colours that some classes were annotated in. The others get ours, which repeat after ten.
    """
    drawn = {name: (red, green, blue) for name, (red, green, blue) in (drawn or {}).items()}
    spare = other_colours(drawn.values())
    taken = [label for name, label in labels.items() if name in drawn and label]

    def colour_of(name: str, label: int) -> Colour:
        place = label - 1 - sum(other < label for other in taken)
        return IGNORED_COLOUR if name == IGNORE_NAME else drawn.get(name, spare[place % len(spare)])

    return {label: colour_of(name, label) for name, label in labels.items() if label}


def other_colours(taken: Collection[Colour]) -> list[Colour]:
    """Our colours without those that are `taken`, and with any that resemble one of those last."""
    spare = [colour for colour in _CLASS_COLOURS if colour not in taken] or _CLASS_COLOURS
    return sorted(spare, key=lambda ours: any(_looks_like(ours, theirs) for theirs in taken))


def _looks_like(ours: Colour, theirs: Colour) -> bool:
    return theirs not in _CLASS_COLOURS and math.dist(ours, theirs) < _MIN_DISTANCE


def error_key(classes: int) -> dict[str, Colour]:
    """The colour of each kind of error that a model of so many classes can make."""
    return {kind: colour for kind, colour in ERROR_COLOURS.items() if kind != "wrong class" or classes > 1}


def casing_of(colour: Colour) -> Colour:
    """Black or white, whichever sets off a line of that colour more. With it, a line shows on any stain."""
    red, green, blue = colour
    return (0, 0, 0) if 0.21 * red + 0.72 * green + 0.07 * blue > 135 else (255, 255, 255)


def is_like_stain(colour: Colour) -> bool:
    """Whether H&E could have that colour. Both its stains absorb green most, and glass absorbs nothing."""
    red, green, blue = colour
    return green < min(red, blue) + 40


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
