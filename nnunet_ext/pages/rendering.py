"""Writes reports. A page is one HTML file, which opens offline and shows users' text as text."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2

from nnunet_ext.pages.columns import columns_of, value_and_bounds
from nnunet_ext.pages.tables import figure
from nnunet_ext.storage.files import write_json, write_text
from nnunet_ext.storage.outputs import OutputFolder
from nnunet_ext.storage.tables import write_table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nnunet_ext.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["columns"] = columns_of
_TEMPLATES.filters["value_and_bounds"] = value_and_bounds
_TEMPLATES.filters["thousands"] = "{:,}".format
_TEMPLATES.filters["percent"] = lambda share: figure(share, ".1%")
_TEMPLATES.filters["hex"] = lambda colour: "#{:02x}{:02x}{:02x}".format(*colour)


def write_page(path: Path, template: str, **values: object) -> None:
    """Fills a template of this package with `values`, and writes the page."""
    write_text(path, _TEMPLATES.get_template(template).render(values))


class ReportFolder(OutputFolder):
    """The folder of a report, which gets each of its files in one call."""

    def write_page(self, name: str, template: str, **values: object) -> Path:
        """Writes an HTML page, and returns its path."""
        with self.writing(name) as file:
            write_page(file, template, **values)
        return self.path / name

    def write_json(self, name: str, content: object) -> None:
        """Writes a JSON file."""
        with self.writing(name) as file:
            write_json(file, content)

    def write_csv(self, name: str, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
        """Writes a CSV file. Without `columns`, it has every key of the `rows`."""
        if not columns:
            rows = list(rows)
            columns = list(dict.fromkeys(key for row in rows for key in row))
        with self.writing(name) as file:
            write_table(file, columns, rows)
