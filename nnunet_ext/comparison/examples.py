"""Pictures of single cases: the image, its reference, and each model's prediction and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.datasets.raw import Reference
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.summary import number
from nnunet_ext.imaging.colours import Colour, label_colours
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.imaging.overlays import error_overlay, overlay
from nnunet_ext.pages.charts import chart
from nnunet_ext.pages.tables import figure

PAGE_SIDE, PRINT_SIDE = 300, 750


@dataclass(frozen=True)
class Example:
    """The captioned pictures of one case, in a row for each model that predicted it."""

    title: str
    rows: list[list[tuple[str, Image.Image]]]

    def as_figure(self) -> Figure:
        """The pictures as one figure, for print."""
        width, height = self.rows[0][0][1].size
        with chart(len(self.rows) * (2.45 * height / width + 0.3)) as drawn:
            for row, all_axes in zip(self.rows, drawn.subplots(len(self.rows), 4, squeeze=False), strict=True):
                for (caption, picture), axes in zip(row, all_axes, strict=True):
                    axes.imshow(picture, interpolation="none")
                    axes.set_title(caption, fontsize=9)
                    axes.set_axis_off()
            return drawn


class Examples:
    """Draws examples from the cases of a comparison."""

    def __init__(self, comparison: Comparison, drawn_colours: Mapping[str, Colour]) -> None:
        self._comparison = comparison
        self.colours = label_colours(comparison.rules.scored_labels, drawn_colours)
        every = [entry.scores for entry in comparison.entries]
        self._references = {case.name: case for scores in every for case in scores.references}
        self._counts = [
            {case.name: counts for case, counts in zip(scores.references, scores.counts, strict=True)}
            for scores in every
        ]

    def ranked(self) -> list[Example]:
        """The worst, median and best case by mean Dice over the models, of those with foreground that all predict."""
        names = [name for name in self._references if all(name in counts for counts in self._counts)]
        if not names:
            return []
        counts = np.array([[each[name] for name in names] for each in self._counts])
        order = np.argsort(overlap.foreground_dice(counts).sum(0), kind="stable")
        order = order[overlap.has_foreground(counts[0])[order]]
        places = {"Worst": 0, "Median": len(order) // 2, "Best": -1} if len(order) else {}
        cases = {rank: self._references[names[order[place]]] for rank, place in places.items()}
        return [self._example(f"{rank}: {case.name}", case, PAGE_SIDE) for rank, case in cases.items()]

    def named(self, names: Sequence[str]) -> list[Example]:
        """Those of the named cases that this comparison has."""
        return [self._example(name, self._references[name], PRINT_SIDE) for name in names if name in self._references]

    def _example(self, title: str, case: Reference, side: int) -> Example:
        rules = self._comparison.rules
        image, truth = read_rgb(case.images[0]), rules.read_reference(case.labels)
        shared = [("Image", overlay(image, truth, {}, side)), ("Reference", overlay(image, truth, self.colours, side))]
        rows = []
        for entry, counts in zip(self._comparison.entries, self._counts, strict=True):
            if case.name in counts:
                predicted = rules.read_prediction(case, entry.predictions.by_case[case.name])
                errors = error_overlay(image, truth, predicted, len(rules.class_names), side)
                dice = figure(number(overlap.foreground_dice(counts[case.name])))
                own = [(entry.name, overlay(image, predicted, self.colours, side)), (f"Errors: Dice {dice}", errors)]
                rows.append([*shared, *own])
        return Example(title, rows)
