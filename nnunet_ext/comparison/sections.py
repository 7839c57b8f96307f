"""A report's section on one set of cases: its tables, charts and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.comparison import plots
from nnunet_ext.comparison.examples import PAGE_SIDE, PRINT_SIDE, Example, Examples
from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.comparison.worst_cases import worst_case_table
from nnunet_ext.imaging.colours import Colour, error_key
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.pages.charts import Panels, publish, save_svg, svg_file
from nnunet_ext.pages.summary_tables import SummaryTables, summary_tables
from nnunet_ext.pages.tables import Table
from nnunet_ext.storage.outputs import OutputFolder

# An example's title, and the caption and data URL of each of its pictures.
_Embedded = tuple[str, list[tuple[str, str]]]


@dataclass(frozen=True)
class Section:
    """What the page shows of one comparison. `galleries` has the examples by their heading."""

    comparison: Comparison
    tables: SummaryTables
    worst: Table
    box_plot: Panels
    confusion: Panels
    types: Panels | None
    colours: dict[str, Colour]
    galleries: dict[str, list[_Embedded]]

    @property
    def error_colours(self) -> dict[str, Colour]:
        return error_key(len(self.comparison.rules.class_names) - 1)

    def all_tables(self, of_one_model: bool) -> list[Table]:
        """The tables for `tables.md` and `tables.tex`."""
        return [*self.tables.in_order(of_one_model), self.worst]


def section_files(sets: Sequence[str], named_cases: Sequence[str]) -> list[str]:
    """The files that the sections on these `sets` may write."""
    charts = [svg_file(f"{kind}_{key}") for kind in ("dice", "confusion", "types") for key in sets]
    return [*charts, *map(_case_file, named_cases)]


def _case_file(case: str) -> str:
    return svg_file(f"case_{case}")


def write_section(
    comparison: Comparison, drawn_colours: Mapping[str, Colour], named_cases: Sequence[str], folder: OutputFolder
) -> Section:
    """Saves the section's charts and named cases as SVG, and returns what the page shows."""
    examples, key, unit = Examples(comparison, drawn_colours), comparison.key, comparison.unit
    for case in named_cases:
        for example in examples.named([case], PRINT_SIDE):
            save_svg(example.as_figure(), folder, _case_file(case))
    galleries = {f"The {unit}s that you named": _embedded(examples.named(named_cases, PAGE_SIDE))}
    galleries |= {f"Worst {unit}s of {entry.name}": _embedded(examples.worst(entry)) for entry in comparison.entries}
    galleries[f"Other {unit}s, for comparison"] = _embedded(examples.typical())
    types_file = svg_file(f"types_{key}")
    if not comparison.has_types:
        folder.remove(types_file)
    return Section(
        comparison=comparison,
        tables=summary_tables(comparison.summaries, comparison.baseline, unit),
        worst=worst_case_table(comparison),
        box_plot=publish(plots.box_plot(comparison), folder, svg_file(f"dice_{key}")),
        confusion=publish(plots.confusion_matrices(comparison), folder, svg_file(f"confusion_{key}")),
        types=publish(plots.type_confusions(comparison), folder, types_file) if comparison.has_types else None,
        colours={name: examples.colours[label] for label, name in enumerate(comparison.rules.class_names) if label},
        galleries=galleries,
    )


def _embedded(examples: Sequence[Example]) -> list[_Embedded]:
    return [(each.title, [(caption, data_url(picture)) for caption, picture in each.pictures]) for each in examples]
