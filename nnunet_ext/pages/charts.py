"""How every chart is drawn, and saved both for its page and as SVG. matplotlib is imported for the first chart."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.pages import tables
from nnunet_ext.storage.outputs import OutputFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURES_FOLDER = "figures"
_LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_STYLE: Any = {
    # Users' names may hold dollar signs, which would otherwise be read as formulas.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Text stays text, for whoever edits a figure, and equal charts give equal files.
    "svg.fonttype": "none",
    "svg.hashsalt": "nnunet-ext",
}


@contextmanager
def chart(height: float, width: float = 10) -> Iterator["Figure"]:
    """Yields an empty figure in our style, of a size in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")


def svg_file(name: str) -> str:
    """The path of a chart's SVG file inside its report's folder."""
    return f"{FIGURES_FOLDER}/{name}.svg"


def publish(figure: "Figure", folder: OutputFolder, name: str) -> str:
    """Saves the SVG file `name`, and returns a data URL of the same chart."""
    import matplotlib

    encoded = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure.savefig(encoded, format="png", dpi=150)
        # The layout is settled, and working it out again would take as long as drawing.
        figure.set_layout_engine("none")
        with folder.writing(name) as file:
            figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def line_style(number: int) -> dict[str, Any]:
    """The colour and dashes that tell a chart's line of this number from the others."""
    lap, position = divmod(number, len(_LINE_COLOURS))
    return {"color": _LINE_COLOURS[position], "linestyle": _LINE_STYLES[lap % 3], "linewidth": 1.2}


def draw_confusion(axes: "Axes", counts: NDArray[Any], classes: Sequence[str], title: str, with_counts: bool) -> None:
    """Draws a confusion matrix, as shares of each reference class, which are the rows. Masked cells are blank."""
    totals = counts.sum(1)
    shares = counts / np.maximum(totals, 1)[:, None]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ma.ndenumerate(shares):
        text = f"{counts[row, column]:,}\n{tables.figure(share, '.0%')}" if with_counts else tables.figure(share, ".1%")
        if totals[row]:
            axes.text(column, row, text, ha="center", va="center", color="white" if share > 0.6 else "black")
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len(classes) > 3 else {}
    axes.set_xticks(range(len(classes)), classes, **slanted)
    axes.set_yticks(range(len(classes)), classes)
    axes.set(title=title, xlabel="Predicted", ylabel="Reference")


def agreement_plots(unit: str, areas: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> "Figure":
    """For each class, its predicted against its annotated `areas`, and Bland and Altman's plot."""
    from nnunet_ext.evaluation.agreement import agreement

    with chart(3.1 * len(areas)) as figure:
        rows = figure.subplots(len(areas), 2, squeeze=False, width_ratios=(2, 3))
        for (against, apart), (name, pair) in zip(rows, areas.items(), strict=True):
            predicted, annotated = np.array(pair)
            figures = agreement(predicted, annotated)
            against.scatter(annotated, predicted, s=14)
            against.axline((0, 0), slope=1, color="grey", linewidth=0.8)
            against.set(title=f"{name}, by {unit}", xlabel="Annotated (mm²)", ylabel="Predicted (mm²)")
            apart.scatter((predicted + annotated) / 2, predicted - annotated, s=14)
            apart.axhline(figures["bias"], color="grey", linewidth=0.8)
            for limit in figures["limits"]:
                apart.axhline(limit, color="grey", linewidth=0.8, linestyle="--")
            apart.set(title="Bias and 95% limits", xlabel="Mean of both (mm²)", ylabel="Predicted - annotated (mm²)")
        return figure
