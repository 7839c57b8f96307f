"""From class names to label numbers, and from one slide's annotations to the labels of any region."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.dataset_format import BACKGROUND_NAME, IGNORE_NAME, MOST_CLASSES
from nnunet_ext.errors import UserError
from nnunet_ext.names import match_key
from nnunet_ext.slides.annotations.shapes import Annotations, area_of, cut_out
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.raster import burn

Meaning = int | Literal["ignore", "roi", "skip"]
ANY_OTHER = "*"
_WORDS: dict[str, Meaning] = {"ignore": "ignore", "roi": "roi", "skip": "skip", BACKGROUND_NAME: 0}


def _is_mask_value(name: str) -> bool:
    return name.isdecimal() or name.startswith("#")


@dataclass(frozen=True)
class ClassMap:
    """What each annotation class means, by its lower-case name, and the name of each label from 1 on."""

    meanings: dict[str, Meaning]
    class_names: tuple[str, ...]

    @classmethod
    def parse(cls, options: Sequence[str], preset: Mapping[str, Meaning] | None = None) -> "ClassMap":
        """`options` are `NAME=VALUE` texts, which win over `preset`. A label takes the first name that it is given."""
        given: dict[str, Meaning] = {}
        for option in options:
            name, _, text = (part.strip() for part in option.rpartition("="))
            meaning = int(text) if text.isdecimal() else _WORDS.get(text.lower())
            if not name or meaning is None:
                raise UserError(f"--label {option}: write NAME=VALUE, where VALUE is a number, ignore, roi or skip.")
            if any(match_key(other) == match_key(name) and given[other] != meaning for other in given):
                raise UserError(f"--label gives '{name}' two values. Keep one.")
            given[name] = meaning
        replaced = set(map(match_key, given))
        named = {name: meaning for name, meaning in (preset or {}).items() if match_key(name) not in replaced} | given
        numbers = sorted({meaning for meaning in named.values() if isinstance(meaning, int)} - {0})
        if numbers != list(range(1, len(numbers) + 1)) or len(numbers) > MOST_CLASSES:
            raise UserError(f"--label uses the numbers {numbers}. nnU-Net needs 1, 2, 3 and so on, without gaps.")
        unfit = (ANY_OTHER, BACKGROUND_NAME, IGNORE_NAME)
        names = [
            next(
                (
                    name
                    for name in named
                    if named[name] == number and name.lower() not in unfit and not _is_mask_value(name)
                ),
                f"class_{number}",
            )
            for number in numbers
        ]
        return cls({match_key(name): meaning for name, meaning in named.items()}, tuple(names) or ("foreground",))

    @property
    def ignore_label(self) -> int:
        return len(self.class_names) + 1

    def labels(self, with_ignore: bool) -> dict[str, int]:
        names = [BACKGROUND_NAME, *self.class_names, *([IGNORE_NAME] if with_ignore else [])]
        return {name: number for number, name in enumerate(names)}

    def resolve(self, names: Iterable[str], from_mask: bool) -> dict[str, Meaning]:
        """The meaning of each name. One without a meaning is an error that lists them all."""
        found = sorted(names)
        meanings = dict(self.meanings)
        if from_mask and not any(map(_is_mask_value, meanings)):
            # Unless the user says otherwise, a mask's values are the labels themselves, and white is the only class.
            meanings = {str(number): number for number in range(1, self.ignore_label)}
            if found == ["255"] and len(self.class_names) == 1:
                meanings["255"] = 1
        fallback = None if from_mask else meanings.get(ANY_OTHER)
        resolved = {name: meanings.get(match_key(name), fallback) for name in found}
        if unmapped := [name for name in found if resolved[name] is None]:
            raise UserError(
                f"no --label for {', '.join(map(repr, unmapped))}. Classes found: {', '.join(map(repr, found))}. "
                "Give each --label NAME=VALUE, with a label from 1 on, 0 for background, ignore, roi or skip."
            )
        return {name: meaning for name, meaning in resolved.items() if meaning is not None}


class SlideLabels:
    """Where shapes overlap, background and ignored ones cut all but their islands, and then the smaller wins.

    What no shape covers is background or, unless the slide is `exhaustive`, ignored.
    """

    def __init__(self, annotations: Annotations, classes: ClassMap, exhaustive: bool = True) -> None:
        meanings = classes.resolve(annotations.names, annotations.from_mask)
        self.ignore_label = classes.ignore_label
        self.unannotated = 0 if exhaustive else self.ignore_label
        drawn: list[tuple[BaseGeometry, int]] = []
        regions = []
        for shape in annotations.shapes:
            meaning = meanings[shape.name]
            if meaning == "roi":
                regions.append(shape.geometry)
            elif meaning == "ignore":
                drawn.append((shape.geometry, self.ignore_label))
            # A mask's "normal" is only what was not outlined, which a partly annotated slide must not trust.
            elif isinstance(meaning, int) and not (annotations.from_mask and meaning == 0):
                drawn.append((shape.geometry, meaning))
        self.region: BaseGeometry | None = shapely.union_all(regions) if regions else None

        drawn.sort(key=lambda shape: (-area_of(shape[0]), shape[1]))
        exclusions = [geometry for geometry, label in drawn if not self._is_class(label) and not annotations.from_mask]
        remains = iter(cut_out([geometry for geometry, label in drawn if self._is_class(label)], exclusions))
        self._shapes = [(next(remains) if self._is_class(label) else geometry, label) for geometry, label in drawn]
        self._index = shapely.STRtree([geometry for geometry, _ in self._shapes])

    def _is_class(self, label: int) -> bool:
        return 0 < label < self.ignore_label

    def lesions(self) -> list[tuple[shapely.Polygon, int]]:
        """Each foreground polygon inside the region of interest, with its label."""
        return [
            (part, label)
            for geometry, label in self._shapes
            if self._is_class(label)
            for part in shapely.get_parts(geometry if self.region is None else geometry.intersection(self.region))
            if part.area > 0
        ]

    def rasterize(self, frame: Frame, box: Box) -> NDArray[np.uint8]:
        labels = np.full((box.height, box.width), self.unannotated, np.uint8)
        hits = np.sort(self._index.query(shapely.box(*frame.extent(box))))
        burn(labels, [self._shapes[hit] for hit in hits], frame, box)
        if self.region is not None:
            inside = np.zeros_like(labels)
            burn(inside, [(self.region, 1)], frame, box)
            labels[inside == 0] = self.ignore_label
        return labels
