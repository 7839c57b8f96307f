"""Summaries as tables of text, and those tables in Markdown and LaTeX."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.storage.files import write_text
from nnunet_ext.storage.outputs import OutputFolder

_STATISTICS = {"per_case_dice": "Dice by {unit}", "pooled_dice": "Dice, pooled", "mdice": "mDice, pooled"}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    "\n": " ",
}


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        def text(cell: str) -> str:
            return re.sub(r"([\\`*_<>|\[\]$&#~])", r"\\\1", cell).replace("\n", " ")

        header, *rows = ("| " + " | ".join(map(text, row)) + " |" for row in (self.columns, *self.rows))
        rule = "| --- |" + " ---: |" * (len(self.columns) - 1)
        return "\n".join([f"### {text(self.title)}", "", header, rule, *rows, "", text(self.note), ""])

    def latex(self) -> str:
        """Needs the package booktabs."""

        def text(cell: str) -> str:
            return cell.translate(str.maketrans(_LATEX))

        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.columns, *self.rows))
        caption = rf"\caption{{{text(self.title)}. {text(self.note)}}}"
        opening = [
            r"\begin{table}",
            r"\centering\small",
            caption,
            rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}",
        ]
        return "\n".join(
            [*opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
        )


def write_markdown_and_latex(folder: OutputFolder, tables: Sequence[Table], warnings: Sequence[str]) -> None:
    cautions = [Table("Warnings", "", ["Read these first"], [[each] for each in warnings])] if warnings else []
    with folder.writing("tables.md") as file:
        write_text(file, "\n".join(table.markdown() for table in [*cautions, *tables]))
    comments = [f"% Warning: {' '.join(warning.split())}" for warning in warnings]
    with folder.writing("tables.tex") as file:
        write_text(file, "\n".join([r"% Needs \usepackage{booktabs}.", *comments, *(each.latex() for each in tables)]))


def figure(value: float | None, style: str = ".3f") -> str:
    return "absent" if value is None else format(value, style)


def with_deviation(spread: Summary, style: str = ".3f") -> str:
    return figure(spread["mean"], style) + ("" if spread["sd"] is None else f" ± {spread['sd']:{style}}")


def with_interval(interval: Summary, style: str = ".3f") -> str:
    bounds = "" if interval["low"] is None else f" ({interval['low']:{style}} to {interval['high']:{style}})"
    return figure(interval["value"], style) + bounds


def _difference_rows(summary: Summary) -> list[list[str]]:
    difference = summary.get("difference")
    if not difference:
        return []
    return [[f"{difference['cases']:,}", *(with_interval(difference[key], "+.3f") for key in _STATISTICS)]]


def _false_positive_rows(summary: Summary) -> list[list[str]]:
    free = summary["foreground_free"]
    if not free["cases"]:
        return []
    return [[f"{free['cases']:,}", f"{free['cases_with_false_positives']:,}", f"{free['false_positive_share']:.3%}"]]


def _cleanup_rows(summary: Summary) -> list[list[str]]:
    if "without_cleanup" not in summary:
        return []
    rows = []
    for word, each in (("with", summary), ("without", summary["without_cleanup"])):
        pixels = [word, figure(each["per_case"]["dice"]["mean"]), figure(each["pooled"]["dice"])]
        rows += [[*pixels, o["part"], figure(o["f1"]), figure(o["aji"])] for o in each["objects"]] or [pixels]
    return rows


def _class_rows(summary: Summary) -> list[list[str]]:
    if len(summary["classes"]) <= 2:
        return []
    return [
        [name, *map(figure, each["pooled"].values()), with_deviation(each["per_case"]["dice"]) if label else ""]
        for label, (name, each) in enumerate(summary["classes"].items())
    ]


def summary_tables(summaries: Mapping[str, Summary], baseline: str = "", unit: str = "image") -> list[Table]:
    """A row for each named summary. Tables that would be empty are left out. `unit` says what a case is."""
    first = next(iter(summaries.values()))
    length = "µm" if first["distance_unit"] == "um" else "px"
    means = {"mdice": "mDice", "miou": "mIoU", "mrecall": "mRecall", "mprecision": "mPrecision"}
    units, statistics = f"{unit.capitalize()}s", [each.format(unit=unit) for each in _STATISTICS.values()]
    by_case = {"dice": "Dice", "iou": "IoU", "recall": "Recall", "precision": "Precision", "accuracy": "Accuracy"}
    group, averaged = first["grouped_by"], " by fold" if "per_fold" in first else ", pooled"
    # The stored count of `patients` is of whatever stands in for them.
    counts = {units: "cases"} | ({} if group == "image" else {f"{group.capitalize()}s": "patients"})
    has_slides = unit == "tile" or any(each["slides"] < each["cases"] for each in summaries.values())
    levels = [level for level, is_known in (("slide", has_slides), ("patient", group == "patient")) if is_known]

    def table(
        title: str, note: str, columns: Sequence[str], rows: Callable[[Summary], Sequence[Sequence[str]]]
    ) -> Table:
        return Table(
            title, note, ["Model", *columns], [[name, *row] for name, each in summaries.items() for row in rows(each)]
        )

    tables = [
        table(
            "Comparison",
            f"In brackets, 95% intervals from a bootstrap over {group}s. "
            "Dice is of the foreground; mDice includes background.",
            [*counts, *statistics],
            lambda summary: [
                [
                    *(f"{summary[key]:,}" for key in counts.values()),
                    *(with_interval(summary["intervals"][key]) for key in _STATISTICS),
                ]
            ],
        ),
        table(
            f"Paired differences against {baseline}",
            f"On the {unit}s that both models predicted. An interval that holds 0 shows no clear difference.",
            [units, *statistics],
            _difference_rows,
        ),
        table(
            "All classes, from pooled counts",
            "Means over the classes, with background."
            + (" Mean ± deviation over folds." if "per_fold" in first else ""),
            [name + averaged for name in means.values()],
            lambda summary: [
                [
                    with_deviation(summary["per_fold"][key])
                    if "per_fold" in summary
                    else figure(summary["pooled"][key])
                    for key in means
                ]
            ],
        ),
        table(
            f"Foreground, by {unit}",
            f"Mean ± deviation over the {unit}s for which each figure is defined. "
            f"Each {unit}'s figure is the mean over its classes.",
            list(by_case.values()),
            lambda summary: [[with_deviation(summary["per_case"][key]) for key in by_case]],
        ),
        table(
            (", ".join(f"{level}s" for level in levels) + " and outlines").capitalize() if levels else "Outlines",
            f"Mean ± deviation. Surface Dice allows {first['surface_tolerance']:g} {length}. "
            "Where only one mask has an outline there is no HD95, and surface Dice is 0. "
            "The image's edge is no outline here. MONAI and DeepMind's surface-distance count it as one, so their "
            "figures differ where a class touches it.",
            [
                *(f"Dice by {level}" for level in levels),
                f"HD95 ({length})",
                "Surface Dice",
                f"{units} with one outline",
            ],
            lambda summary: [
                [
                    *(with_deviation(summary[f"per_{level}"]["dice"]) for level in levels),
                    with_deviation(summary["per_case"]["hd95"], ".1f"),
                    with_deviation(summary["per_case"]["surface_dice"]),
                    f"{summary['cases_with_one_outline']:,}",
                ]
            ],
        ),
        table(
            "Each class",
            f"From pooled counts, except the last column, which is over the {unit}s that have the class in either "
            "mask. A class in neither mask is absent.",
            ["Class", "Dice, pooled", "IoU, pooled", "Recall, pooled", "Precision, pooled", f"Dice by {unit}"],
            _class_rows,
        ),
        table(
            f"{units} without foreground",
            "Dice says nothing of these unless a model errs on them.",
            [units, "With false positives", "Share of their pixels"],
            _false_positive_rows,
        ),
        table(
            "Objects",
            "F1, Dice and Hausdorff are the GlaS challenge's. AJI and panoptic quality (PQ) are means over images.",
            ["Part", "Objects are", "Object F1", "Object Dice", "Hausdorff (native px)", "AJI", "PQ"],
            lambda summary: [
                [o["part"], o["method"], figure(o["f1"]), figure(o["dice"]), figure(o["hausdorff"], ".1f")]
                + [figure(o[key]) for key in ("aji", "panoptic_quality")]
                for o in summary["objects"]
            ],
        ),
        table(
            "With and without clean-up",
            "Every other table is with it. It takes off glass too, and is never chosen on the cases that it scores.",
            [
                "Clean-up",
                f"Dice by {unit}",
                "Dice, pooled",
                *(["Part", "Object F1", "AJI"] if first["objects"] else []),
            ],
            _cleanup_rows,
        ),
    ]
    return [each for each in tables if each.rows]
