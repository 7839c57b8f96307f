"""A report's charts and example cases, as data URLs."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from nnunet_ext.evaluation import overlap
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.imaging.overlays import data_url, label_colours, overlay
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.reports.comparison import Comparison

ERROR_COLOURS = {"false positive": (230, 159, 0), "false negative": (0, 114, 178), "wrong class": (204, 121, 167)}
_MODEL_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_PICTURE_SIDE = 300


@contextmanager
def chart(height: float) -> Iterator[Figure]:
    # Users' names may hold dollar signs, which would otherwise be read as formulas.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        yield Figure(figsize=(10, height), layout="constrained")


def chart_url(figure: Figure) -> str:
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def line_style(number: int) -> dict[str, Any]:
    lap, position = divmod(number, len(_MODEL_COLOURS))
    return {"color": _MODEL_COLOURS[position], "linestyle": _LINE_STYLES[lap % 3], "linewidth": 1.2}


def box_plot(comparison: Comparison) -> str:
    entries = comparison.entries
    values = [dice[~np.isnan(dice)] for dice in (overlap.foreground_dice(entry.scores.counts) for entry in entries)]
    with chart(0.9 + 0.42 * len(entries)) as figure:
        axes = figure.subplots()
        axes.boxplot(
            values,
            orientation="horizontal",
            tick_labels=[entry.name for entry in entries],
            widths=0.55,
            patch_artist=True,
            boxprops={"facecolor": "#cfe6f5"},
            medianprops={"color": "black"},
            flierprops={"markersize": 3, "alpha": 0.5},
        )
        axes.invert_yaxis()
        axes.set_xlim(right=1.005)
        axes.set_xlabel("Foreground Dice by case")
        axes.grid(axis="x", alpha=0.3)
        return chart_url(figure)


def learning_curves(models: Sequence[TrainedModel]) -> str:
    with chart(3.6) as figure:
        loss_axes, dice_axes = figure.subplots(1, 2)
        handles = []
        for number, model in enumerate(models):
            style = line_style(number)
            for fold in model.folds:
                marker = "." if len(fold.losses) < 30 else ""
                loss_axes.plot(fold.losses, marker=marker, **style)
                (line,) = dice_axes.plot(fold.dice, marker=marker, **style)
            handles.append(line)
        for axes, label in ((loss_axes, "Training loss"), (dice_axes, "Dice on validation patches")):
            axes.set(xlabel="Epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        figure.legend(handles, [model.name for model in models], loc="outside right upper", frameon=False)
        return chart_url(figure)


def examples(comparison: Comparison) -> list[dict[str, Any]]:
    """The worst, median and best case by mean Dice over the models, of those with foreground that all predicted."""
    dice = [
        {
            reference.name: value
            for reference, value, counts in zip(
                scores.references, overlap.foreground_dice(scores.counts), scores.counts, strict=True
            )
            if overlap.has_foreground(counts)
        }
        for scores in (entry.scores for entry in comparison.entries)
    ]
    shared = [
        reference
        for reference in comparison.entries[0].scores.references
        if all(reference.name in each for each in dice)
    ]
    ranked = sorted(shared, key=lambda reference: sum(each[reference.name] for each in dice))
    if not ranked:
        return []
    rules, rows = comparison.rules, []
    for rank, position in {"Worst": 0, "Median": len(ranked) // 2, "Best": -1}.items():
        reference = ranked[position]
        image, truth = read_rgb(reference.images[0]), rules.read_reference(reference.labels)
        colours = label_colours(rules.scored_labels)
        pictures = [("Reference", data_url(overlay(image, truth, colours, _PICTURE_SIDE)))]
        for entry, values in zip(comparison.entries, dice, strict=True):
            predicted = rules.read_prediction(entry.predictions.by_case[reference.name])
            picture = _errors(image, truth, predicted, ignored=len(rules.class_names))
            pictures.append((f"{entry.name}: {values[reference.name]:.3f}", data_url(picture)))
        rows.append({"title": f"{rank}: {reference.name}", "pictures": pictures})
    return rows


def _errors(image: Any, truth: Any, predicted: Any, ignored: int) -> Image.Image:
    """On a pale grey image, so that only errors have colour."""
    pale = np.asarray(Image.fromarray(image).convert("L").point(lambda grey: 100 + grey * 0.6).convert("RGB"))
    wrong = (truth != predicted) & (truth != ignored)
    kinds = np.select([~wrong, truth == 0, predicted == 0], [0, 1, 2], 3)
    return overlay(pale, kinds, dict(enumerate(ERROR_COLOURS.values(), start=1)), _PICTURE_SIDE, opacity=0.75)
