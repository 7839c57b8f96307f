"""How a cohort's page spells its figures, and how many rows of a table it shows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from nnunet_ext.pages.tables import Table, figure
from nnunet_ext.segmentation.interpretation import STROMA_SHARE

# What a long table has for one region, patient or compartment: a row for each class.
Rows = Sequence[dict[Any, Any]]
MAX_ROWS = 500


def bounded_table(title: str, note: str, columns: Sequence[str], rows: Iterable[Sequence[str]], file: str) -> Table:
    """A table of the first `rows`, so that thousands cost no more. `file` has them all."""
    shown = list(islice(rows, MAX_ROWS + 1))
    if len(shown) > MAX_ROWS:
        title, note = f"{title}, the first {MAX_ROWS} rows", f"{note} All are in {file}."
    return Table(title, note, columns, shown[:MAX_ROWS])


def first_units(table: pd.DataFrame, classes: int) -> list[Rows]:
    """The rows of the first regions, patients or compartments of a table that has each one's classes in turn."""
    rows = table.head((MAX_ROWS + 1) * classes).to_dict("records")
    return [rows[first : first + classes] for first in range(0, len(rows), classes)]


def cell(value: float | str | None, style: str = ".3f") -> str:
    """A figure or a word. What is not known is "absent"."""
    return value if isinstance(value, str) else figure(None if pd.isna(value) else value, style)


def area_cell(area: float | None) -> str:
    """An area with three significant digits at least, since that of nuclei is a small part of a square millimetre."""
    if area is None or not area > 0:
        return cell(area)
    return figure(area, f".{max(3, 2 - math.floor(math.log10(area)))}f")


def area_and_share(area: float, share: float | None) -> str:
    """An area in mm², with its share of the tissue if there is any."""
    return area_cell(area) + ("" if pd.isna(share) else f" ({figure(share, '.1%')})")


def objects_cell(count: int, longest_mm: float | None) -> str:
    """A number of objects, with the long axis of the longest if that is known."""
    return f"{count:,}" + (f" ({longest_mm:.3g} mm)" if longest_mm and pd.notna(longest_mm) else "")


def ratio_cells(figures: Mapping[str, Any], prefix: str = "") -> list[str]:
    """The ratio of tumour to stroma and the percentage of stroma, whose keys begin with `prefix`."""
    return [cell(figures[f"{prefix}tumour_to_stroma"]), cell(figures[prefix + STROMA_SHARE], ".1%")]


def density_cell(row: Mapping[str, Any]) -> str:
    """A class's density in a compartment, with its number of objects."""
    density = row["objects_per_mm2"]
    return (
        "absent" if pd.isna(density) else f"{figure(density, ',.0f' if density >= 100 else '.1f')} ({row['objects']:,})"
    )
