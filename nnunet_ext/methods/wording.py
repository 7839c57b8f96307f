"""Numbers and lists as they are written in a sentence."""

from collections.abc import Iterable

from nnunet_ext.slides.geometry import Resolution


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 slide" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted_range(counts: Iterable[int], noun: str) -> str:
    """Several counts as one, such as "174 to 273 epochs"."""
    ordered = sorted(counts)
    highest = counted(ordered[-1], noun)
    return highest if ordered[0] == ordered[-1] else f"{ordered[0]:,} to {highest}"


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    """The distinct items in their order, such as "tumour, stroma and fat"."""
    *others, last = dict.fromkeys(map(str, items))
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def named(noun: str, names: Iterable[object]) -> str:
    """A noun with the names of its instances, such as "fold 2" or "folds 0 and 1"."""
    distinct = set(names := list(names))
    return f"{noun}{'s' if len(distinct) > 1 else ''} {listed(names)}"


def pixels(sides: Iterable[int]) -> str:
    """A size, such as "256 × 256 pixels"."""
    return f"{' × '.join(map(str, sides))} pixels"


def micrometres(resolution: Resolution) -> str:
    """A resolution with its unit."""
    return f"{' × '.join(dict.fromkeys(f'{side:.3g}' for side in resolution))} µm per pixel"


def micrometres_range(resolutions: Iterable[Resolution]) -> str:
    """Several resolutions as one, such as "0.25 to 0.5 µm per pixel"."""
    sides = sorted(side for resolution in resolutions for side in resolution)
    return f"{' to '.join(dict.fromkeys(f'{side:.3g}' for side in (sides[0], sides[-1])))} µm per pixel"


def paragraph(sentences: Iterable[str]) -> str:
    """The sentences that are not empty, one after another."""
    return " ".join(filter(None, sentences))
