"""The charts and example pictures of a classifier's report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from sklearn import metrics

from nnunet_ext.classification.metrics import Decisions
from nnunet_ext.classification.patches import Layers, cut, patch_grid
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.networks.danet.network import MAIN, decompose
from nnunet_ext.pages.charts import WIDE_PANEL_WIDTH, chart, confusion_chart, line_style, wrapped
from nnunet_ext.recipes.schema import ClassifierRecipe

_PICTURE_SIDE = 300


def confusion_matrices(levels: Mapping[str, Decisions], classes: Sequence[str]) -> Figure:
    """A confusion matrix for each of `levels`, which are patches and images."""
    matrices = {
        level.capitalize(): metrics.confusion_matrix(decisions.truth, decisions.predicted, labels=range(len(classes)))
        for level, decisions in levels.items()
    }
    return confusion_chart(matrices, classes, with_counts=True)


def roc_curves(levels: Mapping[str, Decisions], classes: Sequence[str]) -> Figure:
    """Each class's ROC curve against the rest, for each of `levels`."""
    with chart(3.3 + 0.19 * len(classes), panels=len(levels)) as figure:
        for panel, (level, decisions) in zip(figure.subfigs, levels.items(), strict=True):
            axes, lines, names = panel.subplots(), [], []
            for label, area in enumerate(decisions.aucs()):
                if not np.isnan(area):
                    false, true, _ = metrics.roc_curve(decisions.truth == label, decisions.probabilities[:, label])
                    lines += axes.plot(false, true, **line_style(label))
                    names.append(wrapped(f"{classes[label]} ({area:.3f})"))
            axes.plot([0, 1], [0, 1], color="grey", linewidth=0.6)
            axes.set(title=level.capitalize(), xlabel="1 - specificity", ylabel="Sensitivity")
            panel.legend(lines, names, loc="outside lower center", frameon=False)
        return figure


def loss_curves(losses: Mapping[int, Sequence[float]]) -> Figure:
    """Each fold's training loss by epoch."""
    with chart(2.6, WIDE_PANEL_WIDTH) as figure:
        axes = figure.subfigs[0].subplots()
        for fold, values in losses.items():
            axes.plot(values, marker=".", label=f"Fold {fold}", **line_style(fold))
        axes.set(xlabel="Epoch", ylabel="Training loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.subfigs[0].legend(loc="outside right upper", frameon=False)
        return figure


def network_inputs(layers: Layers, recipe: ClassifierRecipe) -> list[tuple[str, str]]:
    """The image's middle patch and, if the network gets them, its nuclei and the rest."""
    grid = patch_grid(layers.shape, recipe.input_size)
    parts = decompose(*cut(layers, grid[len(grid) // 2]))
    parts = parts if recipe.network.needs_nuclei else {MAIN: parts[MAIN]}
    pixels = {name: (255 * part).round().byte().permute(1, 2, 0).numpy() for name, part in parts.items()}
    return [(name, data_url(Image.fromarray(each).resize((_PICTURE_SIDE,) * 2))) for name, each in pixels.items()]
