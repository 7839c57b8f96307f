"""The charts of a report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.evaluation import overlap
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.pages.charts import chart, draw_confusion, line_style


def box_plot(comparison: Comparison) -> Figure:
    """Each model's Dice by case, with a mark at the mean that the tables give."""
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
        means = np.array([entry.summary["per_case"]["dice"]["mean"] for entry in entries], float)
        axes.plot(means, range(1, len(entries) + 1), "D", color="#d55e00", markersize=5, zorder=3)
        axes.invert_yaxis()
        axes.set_xlim(right=1.005)
        is_weighted = any((entry.scores.weights != 1).any() for entry in entries)
        note = "the weighted mean, and the box has no weights" if is_weighted else "the mean"
        axes.set_xlabel(f"Foreground Dice by {comparison.unit}. The diamond is {note}.")
        axes.grid(axis="x", alpha=0.3)
        return figure


def learning_curves(models: Sequence[TrainedModel]) -> Figure:
    """The training loss and validation Dice of every fold, by epoch."""
    with chart(3.6) as figure:
        loss_axes, dice_axes = figure.subplots(1, 2)
        handles = []
        for number, model in enumerate(models):
            style = line_style(number)
            for fold in model.folds:
                marker = "." if len(fold.history.losses) < 30 else ""
                loss_axes.plot(fold.history.losses, marker=marker, **style)
                (line,) = dice_axes.plot(fold.history.dice, marker=marker, **style)
            handles.append(line)
        for axes, label in ((loss_axes, "Training loss"), (dice_axes, "Dice on validation patches")):
            axes.set(xlabel="Epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        figure.legend(handles, [model.name for model in models], loc="outside right upper", frameon=False)
        return figure


def confusion_matrices(comparison: Comparison) -> Figure:
    """Each model's confusion matrix of pixels."""
    matrices = {entry.name: entry.scores.confusion for entry in comparison.entries}
    return _matrices(matrices, comparison.rules.class_names, with_counts=False)


def type_confusions(comparison: Comparison) -> Figure:
    """Each model's confusion matrix of objects, with the missed and the false ones last."""
    matrices = {}
    for entry in comparison.entries:
        counts = np.ma.array(np.roll(entry.summary["detection"]["confusion"], -1, axis=(0, 1)))
        counts[-1, -1] = np.ma.masked
        matrices[entry.name] = counts
    return _matrices(matrices, [*comparison.rules.class_names[1:], "no object"], with_counts=True)


def _matrices(matrices: Mapping[str, overlap.Counts], classes: Sequence[str], with_counts: bool) -> Figure:
    side = min(2.2 + 0.55 * len(classes), 10)
    columns = min(len(matrices), int(10 // side))
    rows = math.ceil(len(matrices) / columns)
    with chart(0.9 * side * rows) as figure:
        for number, (name, counts) in enumerate(matrices.items(), start=1):
            draw_confusion(figure.add_subplot(rows, columns, number), counts, classes, name, with_counts)
        return figure
