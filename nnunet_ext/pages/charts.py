"""How every chart is drawn, and saved both for its page and as SVG. matplotlib is imported for the first chart.

A chart is a grid of panels, each as narrow as a phone. Its SVG file has the grid, and a page puts as many panels in a
row as there is room for.
"""

import base64
import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_ext.storage.outputs import OutputFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURES_FOLDER = "figures"
# In inches. Two of the first fit across A4, and the second can shrink to a phone and still be read.
PANEL_WIDTH, WIDE_PANEL_WIDTH = 3.5, 4.4
_DPI, _CSS_PIXELS_AN_INCH = 180, 96
_MAX_ROOMY_CLASSES = 6
_LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_STYLE: Any = {
    # Users' names may hold dollar signs, which would otherwise be read as formulas.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Text stays text, for whoever edits a figure, and equal charts give equal files.
    "svg.fonttype": "none",
    "svg.hashsalt": "nnunet-ext",
}


@dataclass(frozen=True)
class Panels:
    """A chart as a page shows it: a data URL for each panel, and the `width` in CSS pixels that it was drawn for."""

    urls: list[str]
    width: int


def _in_our_style() -> AbstractContextManager[None]:
    """It starts from matplotlib's defaults, since nnU-Net's plots and users' notebooks change those of the process."""
    import matplotlib.style

    return matplotlib.style.context(["default", _STYLE])


@contextmanager
def chart(height: float, width: float = PANEL_WIDTH, panels: int = 1, columns: int = 3) -> Iterator["Figure"]:
    """Yields a figure in our style, whose `subfigs` are empty panels. The size is that of one panel, in inches."""
    from matplotlib.figure import Figure

    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    with _in_our_style():
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        grid = figure.add_gridspec(rows, columns, wspace=0, hspace=0)
        for place in range(panels):
            figure.add_subfigure(grid[place])
        yield figure


def wrapped(name: str, length: int = 36) -> str:
    """A user's name on as many lines as a panel needs for it."""
    return textwrap.fill(name, length)


def svg_file(name: str) -> str:
    """The path of a chart's SVG file inside its report's folder."""
    return f"{FIGURES_FOLDER}/{name}.svg"


def save_svg(figure: "Figure", folder: OutputFolder, name: str) -> None:
    """Saves a chart as the SVG file `name`."""
    with _in_our_style(), folder.writing(name) as file:
        figure.savefig(file, format="svg", dpi=_DPI, metadata={"Date": None})


def publish(figure: "Figure", folder: OutputFolder, name: str) -> Panels:
    """Saves the SVG file `name`, and returns the same chart for a page."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set_dpi(_DPI)
    with _in_our_style():
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    whole, urls = Image.frombytes("RGBA", size, pixels).convert("RGB"), []
    for panel in figure.subfigs:
        left, bottom, right, top = panel.bbox.extents
        encoded = io.BytesIO()
        whole.crop((left, whole.height - top, right, whole.height - bottom)).save(encoded, "PNG")
        urls.append("data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode())
    width = round(figure.subfigs[0].bbox.width / _DPI * _CSS_PIXELS_AN_INCH)
    # The layout is settled, and working it out again would take as long as drawing.
    figure.set_layout_engine("none")
    save_svg(figure, folder, name)
    return Panels(urls, width)


def line_style(number: int) -> dict[str, Any]:
    """The colour and dashes that tell a chart's line of this number from the others."""
    lap, position = divmod(number, len(_LINE_COLOURS))
    return {"color": _LINE_COLOURS[position], "linestyle": _LINE_STYLES[lap % 3], "linewidth": 1.2}


def confusion_chart(matrices: Mapping[str, NDArray[Any]], classes: Sequence[str], with_counts: bool) -> "Figure":
    """A panel for each named confusion matrix, as shares of the reference's classes, which are the rows."""
    count, names = len(classes), [wrapped(name, 14) for name in classes]
    width = max(PANEL_WIDTH, 1.3 + 0.25 * count)
    height = min(1.3 + 0.45 * count, width - 0.1)
    with chart(height, width, len(matrices)) as figure:
        for panel, (title, counts) in zip(figure.subfigs, matrices.items(), strict=True):
            axes = panel.subplots()
            _draw_confusion(axes, counts, with_counts)
            is_slanted = count * max(map(len, classes)) > 28
            slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
            axes.set_xticks(range(count), names, **slant)
            axes.set_yticks(range(count), names)
            axes.tick_params(labelsize=9 if count <= 4 else 8)
            axes.set(xlabel="Predicted" + (" (%)" if count > _MAX_ROOMY_CLASSES else ""), ylabel="Reference")
            panel.suptitle(wrapped(title), fontsize=9.5)
        return figure


def _percentage(share: float, decimals: int) -> str:
    """A cell has no room for more digits, so a share that would round to zero is given as under the last."""
    step = 10.0**-decimals
    return f"<{step:g}" if 0 < 100 * share <= step / 2 else f"{100 * share:.{decimals}f}"


def _draw_confusion(axes: "Axes", counts: NDArray[Any], with_counts: bool) -> None:
    """Masked cells are blank. Small cells have room only for whole percentages."""
    totals = counts.sum(1)
    shares = counts / np.maximum(totals, 1)[:, None]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    size = 9 if len(counts) <= 4 else 7.5
    for (row, column), share in np.ma.ndenumerate(shares):
        if len(counts) > _MAX_ROOMY_CLASSES:
            text = _percentage(share, 0)
        elif with_counts:
            text = f"{counts[row, column]:,}\n{_percentage(share, 0)}%"
        else:
            text = f"{_percentage(share, 1 if len(counts) <= 5 else 0)}%"
        if totals[row]:
            colour = "white" if share > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size, in_layout=False)


def agreement_plots(unit: str, areas: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> "Figure":
    """For each class, its predicted against its annotated `areas`, and Bland and Altman's plot."""
    from nnunet_ext.evaluation.agreement import agreement

    with chart(2.7, panels=2 * len(areas), columns=2) as figure:
        every = [panel.subplots() for panel in figure.subfigs]
        for axes in every:
            axes.locator_params(axis="x", nbins=4)
        for against, apart, (name, pair) in zip(every[::2], every[1::2], areas.items(), strict=True):
            predicted, annotated = np.array(pair)
            figures = agreement(predicted, annotated)
            against.scatter(annotated, predicted, s=14)
            against.axline((0, 0), slope=1, color="grey", linewidth=0.8)
            against.set(title=wrapped(f"{name}, by {unit}"), xlabel="Annotated (mm²)", ylabel="Predicted (mm²)")
            apart.scatter((predicted + annotated) / 2, predicted - annotated, s=14)
            apart.axhline(figures["bias"], color="grey", linewidth=0.8)
            for limit in figures["limits"]:
                apart.axhline(limit, color="grey", linewidth=0.8, linestyle="--")
            apart.set_title(wrapped(f"{name}: bias and 95% limits"))
            apart.set(xlabel="Mean of both (mm²)", ylabel="Predicted - annotated (mm²)")
        return figure
