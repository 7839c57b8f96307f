"""Summaries as tables of text, and those tables in Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.storage.files import write_text
from nnunet_ext.storage.outputs import OutputFolder

_STATISTICS = {"per_case_dice": "Dice by {unit}", "pooled_dice": "Dice, pooled", "mdice": "mDice, pooled"}
_MEANS = {"mdice": "mDice", "miou": "mIoU", "mrecall": "mRecall", "mprecision": "mPrecision"}
# The heading of each figure of detection, and its format.
_DETECTION = {
    "f1": ("Detection F1", ".3f"),
    "precision": ("Precision", ".3f"),
    "recall": ("Recall", ".3f"),
    "aji": ("AJI", ".3f"),
    "panoptic_quality": ("PQ", ".3f"),
    "count_error": ("Count error", "+.1%"),
    "absolute_count_error": ("Absolute error", ".1%"),
    "count_r2": ("R² of counts", ".2f"),
    "type_accuracy": ("Type accuracy", ".3f"),
    "mpq_pooled": ("mPQ+, pooled", ".3f"),
    "mpq_per_case": ("mPQ by {unit}", ".3f"),
    "mean_count_r2": ("Mean R² of counts", ".2f"),
    "f_score": ("F-score", ".3f"),
    "pq_pooled": ("PQ, pooled", ".3f"),
    "pq_per_case": ("PQ by {unit}", ".3f"),
}
# One pixel is a far greater share of any cohort.
_ROUNDING_ERROR = 1e-14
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
    "²": r"$^2$",
    "\n": " ",
}


@dataclass(frozen=True)
class Table:
    """A table of text, with a note to go under it."""

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        """The table as Markdown, under its title."""

        def text(cell: str) -> str:
            return re.sub(r"([\\`*_<>|\[\]$&#~])", r"\\\1", cell).replace("\n", " ")

        header, *rows = ("| " + " | ".join(map(text, row)) + " |" for row in (self.columns, *self.rows))
        rule = "| --- |" + " ---: |" * (len(self.columns) - 1)
        return "\n".join([f"### {text(self.title)}", "", header, rule, *rows, "", text(self.note), ""])

    def latex(self) -> str:
        """The table as LaTeX, which needs the package booktabs."""

        def text(cell: str) -> str:
            return cell.translate(str.maketrans(_LATEX))

        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.columns, *self.rows))
        caption = rf"\caption{{{text(self.title)}. {text(self.note)}}}"
        alignment = "l" + "r" * (len(self.columns) - 1)
        opening = [r"\begin{table}", r"\centering\small", caption, rf"\begin{{tabular}}{{{alignment}}}"]
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}", ""])


def write_markdown_and_latex(folder: OutputFolder, tables: Sequence[Table], warnings: Sequence[str]) -> None:
    """Writes `tables.md` and `tables.tex`, each with the warnings at its top."""
    cautions = [Table("Warnings", "", ["Read these first"], [[each] for each in warnings])] if warnings else []
    with folder.writing("tables.md") as file:
        write_text(file, "\n".join(table.markdown() for table in [*cautions, *tables]))
    comments = [f"% Warning: {' '.join(warning.split())}" for warning in warnings]
    with folder.writing("tables.tex") as file:
        write_text(file, "\n".join([r"% Needs \usepackage{booktabs}.", *comments, *(each.latex() for each in tables)]))


def figure(value: float | None, style: str = ".3f") -> str:
    """A figure as text, or "absent". One that `style` would round to zero gets two significant digits instead."""
    if value is None:
        return "absent"
    text = format(value, style)
    if re.search("[1-9]", text) or not _ROUNDING_ERROR < abs(value) < 1:
        return text
    shown = abs(value) * (100 if style.endswith("%") else 1)
    return format(value, re.sub(r"\.\d+", f".{1 - math.floor(math.log10(shown))}", style))


def with_deviation(spread: Summary, style: str = ".3f") -> str:
    """A mean and its deviation as text, such as "0.812 ± 0.034"."""
    return figure(spread["mean"], style) + ("" if spread["sd"] is None else f" ± {figure(spread['sd'], style)}")


def with_interval(interval: Summary, style: str = ".3f") -> str:
    """A value and its interval as text, such as "0.812 (0.790 to 0.835)"."""
    value, low, high = (figure(interval[key], style) for key in ("value", "low", "high"))
    return value if interval["low"] is None else f"{value} ({low} to {high})"


def _difference_rows(summary: Summary) -> list[list[str]]:
    difference = summary.get("difference")
    if not difference:
        return []
    return [[f"{difference['cases']:,}", *(with_interval(difference[key], "+.3f") for key in _STATISTICS)]]


def _false_positive_rows(summary: Summary) -> list[list[str]]:
    free = summary["foreground_free"]
    if not free["cases"]:
        return []
    share = figure(free["false_positive_share"], ".3%")
    return [[f"{free['cases']:,}", f"{free['cases_with_false_positives']:,}", share]]


def _cleanup_rows(summary: Summary) -> list[list[str]]:
    if "without_cleanup" not in summary:
        return []
    rows = []
    for word, figures in (("with", summary), ("without", summary["without_cleanup"])):
        pixels = [word, figure(figures["per_case"]["dice"]["mean"]), figure(figures["pooled"]["dice"])]
        objects = [[*pixels, row["part"], figure(row["f1"]), figure(row["aji"])] for row in figures["objects"]]
        rows += objects or [pixels]
    return rows


def _mean_rows(summary: Summary) -> list[list[str]]:
    if "per_fold" in summary:
        return [[with_deviation(summary["per_fold"][key]) for key in _MEANS]]
    return [[figure(summary["pooled"][key]) for key in _MEANS]]


def _object_rows(summary: Summary) -> list[list[str]]:
    styles = {"f1": ".3f", "dice": ".3f", "hausdorff": ".1f", "aji": ".3f", "panoptic_quality": ".3f"}
    return [
        [row["part"], row["method"], *(figure(row[key], style) for key, style in styles.items())]
        for row in summary["objects"]
    ]


def _class_rows(summary: Summary) -> list[list[str]]:
    if len(summary["classes"]) <= 2:
        return []
    return [
        [name, *map(figure, each["pooled"].values()), with_deviation(each["per_case"]["dice"]) if label else ""]
        for label, (name, each) in enumerate(summary["classes"].items())
    ]


def _confusion_rows(detection: Summary) -> list[list[str]]:
    false, *by_type = ([f"{count:,}" for count in row] for row in detection["confusion"])
    rows = [[name, *paired, missed] for name, (missed, *paired) in zip(detection["types"], by_type, strict=True)]
    return [*rows, ["no object", *false[1:], ""]]


def _detection_tables(summaries: Mapping[str, Summary], baseline: str, unit: str) -> list[Table]:
    """The tables of objects that were paired by their centres, of their counts and of any types."""
    models = {name: summary["detection"] for name, summary in summaries.items() if "detection" in summary}
    if not models:
        return []
    first = next(iter(summaries.values()))
    radius = "3 µm" if first["distance_unit"] == "um" else "12 pixels, which is 3 µm at 40x"
    typed = {name: figures for name, figures in models.items() if "types" in figures}
    types = list(next(iter(typed.values()))["types"]) if typed else []

    def headings(*keys: str) -> list[str]:
        return [_DETECTION[key][0].format(unit=unit) for key in keys]

    def cells(figures: Summary, keys: Sequence[str], sign: str = "") -> list[str]:
        styles = (_DETECTION[key][1] for key in keys)
        return [
            with_interval(figures[key], style if "+" in style else sign + style)
            for key, style in zip(keys, styles, strict=True)
        ]

    def counts(figures: Summary) -> list[str]:
        return [f"{figures[key]:,}" for key in ("reference_objects", "predicted_objects")]

    detection = ("f1", "precision", "recall", "aji", "panoptic_quality")
    errors = ("count_error", "absolute_count_error", "count_r2")
    means = ("type_accuracy", "mpq_pooled", "mpq_per_case", "mean_count_r2")
    by_type = ("f_score", "pq_pooled", "pq_per_case")
    compared = ("f1", "panoptic_quality", "absolute_count_error", *(["mpq_pooled"] if types else []))
    type_column = ["Type"] if types else []
    return [
        Table(
            "Detection",
            f"Without regard to types, and with 95% intervals over {first['grouped_by']}s. As in HoVer-Net, objects "
            f"pair if their centres lie within {radius}. An object over ten times that wide, such as a gland, is "
            f"allowed a quarter of its diameter. AJI and PQ are means over {unit}s.",
            ["Model", *headings(*detection)],
            [[name, *cells(figures, detection)] for name, figures in models.items()],
        ),
        Table(
            f"Detection, paired differences against {baseline}",
            f"On the {unit}s that both models predicted. The absolute error is that of the counts.",
            ["Model", *headings(*compared)],
            [
                [name, *cells(figures["difference"], compared, "+")]
                for name, figures in models.items()
                if "difference" in figures
            ],
        ),
        Table(
            "Counts of objects",
            f"The count error is that of the total, and is positive for too many. The absolute error sums each "
            f"{unit}'s, so that none cancel. Both are shares of the reference's count. R² is over the {unit}s.",
            ["Model", *type_column, "Reference", "Predicted", *headings(*errors)],
            [
                [name, *([kind] if types else []), *counts(row), *cells(row, errors)]
                for name, figures in models.items()
                for kind, row in [("all types", figures), *figures.get("types", {}).items()]
            ],
        ),
        Table(
            "All types",
            "Accuracy is among the paired objects. mPQ+ and the mean R² are CoNIC's, and mPQ is PanNuke's, without "
            "its mean over tissues.",
            ["Model", *headings(*means)],
            [[name, *cells(figures, means)] for name, figures in typed.items()],
        ),
        Table(
            "Each type",
            "The F-score is HoVer-Net's, in which a wrong type weighs twice as much as a missed or false object. "
            f"Pooled PQ is CoNIC's. PQ by {unit} is PanNuke's, over the {unit}s whose reference has the type.",
            ["Model", "Type", *headings(*by_type)],
            [
                [name, kind, *cells(row, by_type)]
                for name, figures in typed.items()
                for kind, row in figures["types"].items()
            ],
        ),
        Table(
            "Confusion of the types",
            "Each row counts what the objects of one type were taken for. The row of no object has the false ones.",
            ["Model", "Reference", *types, "no object"],
            [[name, *row] for name, figures in typed.items() for row in _confusion_rows(figures)],
        ),
    ]


def summary_tables(summaries: Mapping[str, Summary], baseline: str = "", unit: str = "image") -> list[Table]:
    """The tables that compare the named summaries, without those that would be empty. `unit` is what a case is."""
    first = next(iter(summaries.values()))
    length = "µm" if first["distance_unit"] == "um" else "px"
    units = f"{unit.capitalize()}s"
    statistics = [heading.format(unit=unit) for heading in _STATISTICS.values()]
    by_case = {"dice": "Dice", "iou": "IoU", "recall": "Recall", "precision": "Precision", "accuracy": "Accuracy"}
    group = first["grouped_by"]
    averaged = " by fold" if "per_fold" in first else ", pooled"
    # The stored count of `patients` is of whatever stands in for them.
    counts = {units: "cases"} | ({} if group == "image" else {f"{group.capitalize()}s": "patients"})
    has_slides = unit == "tile" or any(each["slides"] < each["cases"] for each in summaries.values())
    levels = [level for level, is_known in (("slide", has_slides), ("patient", group == "patient")) if is_known]
    object_columns = ["Part", "Object F1", "AJI"] if first["objects"] else []

    def table(
        title: str, note: str, columns: Sequence[str], rows: Callable[[Summary], Sequence[Sequence[str]]]
    ) -> Table:
        named = [[name, *row] for name, summary in summaries.items() for row in rows(summary)]
        return Table(title, note, ["Model", *columns], named)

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
            [name + averaged for name in _MEANS.values()],
            _mean_rows,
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
            _object_rows,
        ),
        *_detection_tables(summaries, baseline, unit),
        table(
            "With and without clean-up",
            "Every other table is with it. It takes off glass too, and is never chosen on the cases that it scores.",
            ["Clean-up", f"Dice by {unit}", "Dice, pooled", *object_columns],
            _cleanup_rows,
        ),
    ]
    return [each for each in tables if each.rows]
