"""The charts of a report."""

import math
from collections.abc import Sequence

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
                marker = "." if len(fold.losses) < 30 else ""
                loss_axes.plot(fold.losses, marker=marker, **style)
                (line,) = dice_axes.plot(fold.dice, marker=marker, **style)
            handles.append(line)
        for axes, label in ((loss_axes, "Training loss"), (dice_axes, "Dice on validation patches")):
            axes.set(xlabel="Epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        figure.legend(handles, [model.name for model in models], loc="outside right upper", frameon=False)
        return figure


def confusion_matrices(comparison: Comparison) -> Figure:
    """Each model's confusion matrix."""
    classes, entries = comparison.rules.class_names, comparison.entries
    side = min(2.2 + 0.55 * len(classes), 10)
    columns = min(len(entries), int(10 // side))
    rows = math.ceil(len(entries) / columns)
    with chart(0.9 * side * rows) as figure:
        for number, entry in enumerate(entries, start=1):
            axes = figure.add_subplot(rows, columns, number)
            draw_confusion(axes, entry.scores.confusion, classes, entry.name, with_counts=False)
        return figure
