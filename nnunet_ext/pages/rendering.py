"""HTML pages that are one file, open offline and show users' text as text."""

from pathlib import Path

import jinja2

from nnunet_ext.storage.files import write_text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nnunet_ext.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["thousands"] = "{:,}".format
_TEMPLATES.filters["percent"] = "{:.1%}".format
_TEMPLATES.filters["hex"] = lambda colour: "#{:02x}{:02x}{:02x}".format(*colour)


def write_page(path: Path, template: str, **values: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(values))
