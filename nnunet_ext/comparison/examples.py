"""Pictures of single cases: the image, its reference, and each model's prediction and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from nnunet_ext.comparison.scored_models import Comparison, Entry
from nnunet_ext.comparison.worst_cases import WORST_CASES, worst_cases
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.summary import number
from nnunet_ext.imaging.colours import Colour, label_colours
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.imaging.overlays import error_overlay, labels_overlay, overlay
from nnunet_ext.pages.charts import chart, wrapped
from nnunet_ext.pages.tables import figure

PRINT_SIDE = 750
_PAGE_SIDE, _SMALL_SIDE = 300, 220
# With more models, fewer cases are drawn, and smaller, so that the page stays small enough to send.
_MAX_FULLY_SHOWN_MODELS = 4
_Captioned = tuple[str, Image.Image]


@dataclass(frozen=True)
class Example:
    """One case's captioned pictures: the `shared` image and reference, and each model's prediction and errors."""

    title: str
    shared: list[_Captioned]
    by_model: list[list[_Captioned]]

    @property
    def pictures(self) -> list[_Captioned]:
        return [*self.shared, *(picture for own in self.by_model for picture in own)]

    def as_figure(self) -> Figure:
        """The pictures as one figure for a paper, with a row for each model."""
        width, height = self.shared[0][1].size
        with chart(2.45 * height / width + 0.3, 10, len(self.by_model), columns=1) as drawn:
            for own, panel in zip(self.by_model, drawn.subfigs, strict=True):
                for (caption, picture), axes in zip([*self.shared, *own], panel.subplots(1, 4), strict=True):
                    axes.imshow(picture, interpolation="none")
                    axes.set_title(wrapped(caption), fontsize=9)
                    axes.set_axis_off()
            return drawn


class Examples:
    """Draws examples from the cases of a comparison."""

    def __init__(self, comparison: Comparison, drawn_colours: Mapping[str, Colour]) -> None:
        self._rules, self._entries = comparison.rules, comparison.entries
        self._shows_all = len(self._entries) <= _MAX_FULLY_SHOWN_MODELS
        self.page_side = _PAGE_SIDE if self._shows_all else _SMALL_SIDE
        self.colours = label_colours(comparison.rules.scored_labels, drawn_colours)
        self._references = {case.name: case for entry in self._entries for case in entry.scores.references}
        self._counts = {
            entry.name: dict(zip((case.name for case in entry.scores.references), entry.scores.counts, strict=True))
            for entry in self._entries
        }

    def worst(self, entry: Entry) -> list[Example]:
        """One model's own worst cases and false positives. A case that is several of these is drawn once."""
        worst = worst_cases(entry, self._rules)
        ranks = ("Lowest Dice", "Second lowest Dice", "Third lowest Dice")[: WORST_CASES if self._shows_all else 2]
        reasons = {case: [rank] for case, rank in zip(worst.lowest, ranks, strict=False)}
        if false := worst.false_positive:
            reasons.setdefault(false.case, []).append(f"Worst false positive, {false.extent}")
        if (alarm := worst.false_alarm) and alarm != false:
            reasons[alarm.case] = [f"Worst false positive without any foreground, {alarm.extent}"]
        return [
            self._example(f"{'. '.join(own)}: {case}", case, [entry], self.page_side) for case, own in reasons.items()
        ]

    def typical(self) -> list[Example]:
        """The median and best case by mean Dice over the models, of those with foreground that all predict."""
        names = [name for name in self._references if all(name in counts for counts in self._counts.values())]
        if not names:
            return []
        counts = np.array([[each[name] for name in names] for each in self._counts.values()])
        order = np.argsort(overlap.foreground_dice(counts).sum(0), kind="stable")
        order = order[overlap.has_foreground(counts[0])[order]]
        places = {"Median": len(order) // 2} | ({"Best": -1} if self._shows_all else {})
        over = " over the models" if len(self._entries) > 1 else ""
        cases = {f"{rank} Dice{over}": names[order[place]] for rank, place in places.items() if len(order)}
        return [self._example(f"{rank}: {case}", case, self._entries, self.page_side) for rank, case in cases.items()]

    def named(self, names: Sequence[str], side: int) -> list[Example]:
        """Those of the named cases that this comparison has."""
        return [self._example(name, name, self._entries, side) for name in names if name in self._references]

    def _example(self, title: str, name: str, entries: Sequence[Entry], side: int) -> Example:
        rules, case = self._rules, self._references[name]
        image, truth = read_rgb(case.images[0]), rules.read_reference(case.labels)
        ignored = len(rules.class_names)
        reference = "Reference (hatched: not scored)" if (truth == ignored).any() else "Reference"
        shared = [
            ("Image", overlay(image, truth, {}, side)),
            (reference, labels_overlay(image, truth, self.colours, ignored, side)),
        ]
        by_model = []
        for entry in entries:
            if (counts := self._counts[entry.name].get(name)) is not None:
                predicted = rules.read_prediction(case, entry.predictions.by_case[name])
                outlined = overlay(image, predicted, self.colours, side)
                errors = error_overlay(image, truth, predicted, ignored, side)
                by_model.append([(entry.name, outlined), (self._dice_caption(counts, side < PRINT_SIDE), errors)])
        return Example(title, shared, by_model)

    def _dice_caption(self, counts: overlap.Counts, with_classes: bool) -> str:
        """With each class's Dice where the case has several, since their mean hides one that was missed."""
        by_class = zip(self._rules.class_names[1:], overlap.dice(counts)[1:], strict=True)
        present = [f"{name} {figure(dice, '.2f')}" for name, dice in by_class if not np.isnan(dice)]
        caption = f"Errors: Dice {figure(number(overlap.foreground_dice(counts)))}"
        return caption + (f" ({', '.join(present)})" if with_classes and len(present) > 1 else "")
