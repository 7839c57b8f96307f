"""The charts of a report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.evaluation import overlap
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.pages.charts import WIDE_PANEL_WIDTH, chart, confusion_chart, line_style, wrapped


def box_plot(comparison: Comparison) -> Figure:
    """Each model's Dice by case, with a mark at the mean that the tables give."""
    entries = comparison.entries
    values = [dice[~np.isnan(dice)] for dice in (overlap.foreground_dice(entry.scores.counts) for entry in entries)]
    with chart(0.7 + 0.4 * len(entries), WIDE_PANEL_WIDTH) as figure:
        axes = figure.subfigs[0].subplots()
        axes.boxplot(
            values,
            orientation="horizontal",
            widths=0.36,
            patch_artist=True,
            boxprops={"facecolor": "#cfe6f5"},
            medianprops={"color": "black"},
            flierprops={"markersize": 3, "alpha": 0.5},
        )
        means = np.array([entry.summary["per_case"]["dice"]["mean"] for entry in entries], float)
        axes.plot(means, range(1, len(entries) + 1), "D", color="#d55e00", markersize=5, zorder=3)
        # Beside its box, a name would take half the width.
        for row, entry in enumerate(entries, start=1):
            name = entry.name if len(entry.name) <= 52 else f"{entry.name[:25]}…{entry.name[-26:]}"
            axes.text(0.01, row - 0.27, name, transform=axes.get_yaxis_transform(), in_layout=False)
        axes.set(yticks=[], ylim=(len(entries) + 0.4, 0.3))
        axes.set_xlim(right=1.005)
        is_weighted = any((entry.scores.weights != 1).any() for entry in entries)
        note = "the weighted mean, and the box has no weights" if is_weighted else "the mean"
        axes.set_xlabel(wrapped(f"Foreground Dice by {comparison.unit}. The diamond is {note}.", 56))
        axes.grid(axis="x", alpha=0.3)
        return figure


def learning_curves(models: Sequence[TrainedModel]) -> Figure:
    """The training loss and validation Dice of every fold, by epoch."""
    names = [wrapped(model.name) for model in models]
    lines_of_key = sum(name.count("\n") + 1 for name in names)
    with chart(max(2.6, 0.2 * lines_of_key + 0.2), panels=2 if len(models) == 1 else 3) as figure:
        loss_axes, dice_axes = (panel.subplots() for panel in figure.subfigs[:2])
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
        if len(models) > 1:
            figure.subfigs[2].legend(handles, names, loc="upper left", frameon=False)
        return figure


def confusion_matrices(comparison: Comparison) -> Figure:
    """Each model's confusion matrix of pixels."""
    matrices = {entry.name: entry.scores.confusion for entry in comparison.entries}
    return confusion_chart(matrices, comparison.rules.class_names, with_counts=False)


def type_confusions(comparison: Comparison) -> Figure:
    """Each model's confusion matrix of objects, with the missed and the false ones last."""
    matrices = {}
    for entry in comparison.entries:
        counts = np.ma.array(np.roll(entry.summary["detection"]["confusion"], -1, axis=(0, 1)))
        counts[-1, -1] = np.ma.masked
        matrices[entry.name] = counts
    return confusion_chart(matrices, [*comparison.rules.class_names[1:], "no object"], with_counts=True)
