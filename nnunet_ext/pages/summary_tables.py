"""The scores of one or more models on a set of cases, as the tables of `report` and `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.evaluation.bootstrap import MIN_GROUPS
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.pages.detection_tables import detection_tables
from nnunet_ext.pages.tables import Table, figure, with_deviation, with_interval

_STATISTICS = {"per_case_dice": "Dice by {unit}", "pooled_dice": "Dice, pooled", "mdice": "mDice, pooled"}
_MEANS = {"mdice": "mDice", "miou": "mIoU", "mrecall": "mRecall", "mprecision": "mPrecision"}
# The heading of each figure that a class has with an interval, and its format.
_BY_CLASS = {
    "dice": ("Dice", ".3f"),
    "recall": ("Recall", ".3f"),
    "precision": ("Precision", ".3f"),
    "area_error": ("Area error", "+.1%"),
}


@dataclass(frozen=True)
class SummaryTables:
    """A set's tables. Models are ranked by the `overall` ones, and one model is judged by those `by_class`."""

    overall: list[Table]
    by_class: list[Table]
    further: list[Table]

    def in_order(self, of_one_model: bool) -> list[Table]:
        """All of them, with those first that the reader decides by."""
        leading = [*self.by_class, *self.overall] if of_one_model else [*self.overall, *self.by_class]
        return [*leading, *self.further]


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
    return [
        [name, f"{figures['groups']:,}", *(with_interval(figures[key], style) for key, (_, style) in _BY_CLASS.items())]
        for name, figures in summary["intervals"]["classes"].items()
    ]


def _further_class_rows(summary: Summary) -> list[list[str]]:
    if len(summary["classes"]) <= 2:
        return []
    return [
        [name, *map(figure, each["pooled"].values()), with_deviation(each["per_case"]["dice"]) if label else ""]
        for label, (name, each) in enumerate(summary["classes"].items())
    ]


def summary_tables(summaries: Mapping[str, Summary], baseline: str = "", unit: str = "image") -> SummaryTables:
    """The tables of the named summaries, without those that would be empty. `unit` is what a case is."""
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

    by_type, further_detection = detection_tables(summaries, baseline, unit)
    overall = [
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
    ]
    by_class = [
        table(
            "Each class",
            f"From pooled counts of pixels. In brackets, 95% intervals from a bootstrap over {group}s, if at least "
            f"{MIN_GROUPS} of them have the class. Recall is the share of the class that was found, and precision "
            "the share of what was called so that is right. The area error is positive for too much.",
            ["Class", f"{group.capitalize()}s with it", *(heading for heading, _ in _BY_CLASS.values())],
            _class_rows,
        ),
        *by_type,
        table(
            "Objects",
            "F1, Dice and Hausdorff are the GlaS challenge's. AJI and panoptic quality (PQ) are means over images.",
            ["Part", "Objects are", "Object F1", "Object Dice", "Hausdorff (native px)", "AJI", "PQ"],
            _object_rows,
        ),
        table(
            f"{units} without foreground",
            "Dice says nothing of these unless a model errs on them.",
            [units, "With false positives", "Share of their pixels"],
            _false_positive_rows,
        ),
    ]
    further = [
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
            "Further figures of each class",
            f"From pooled counts, except the last column, which is over the {unit}s that have the class in either "
            "mask. A class in neither mask is absent.",
            ["Class", "Dice, pooled", "IoU, pooled", "Recall, pooled", "Precision, pooled", f"Dice by {unit}"],
            _further_class_rows,
        ),
        *further_detection,
        table(
            "With and without clean-up",
            "Every other table is with it. It takes off glass too, and is never chosen on the cases that it scores.",
            ["Clean-up", f"Dice by {unit}", "Dice, pooled", *object_columns],
            _cleanup_rows,
        ),
    ]
    return SummaryTables(*([each for each in tables if each.rows] for tables in (overall, by_class, further)))
