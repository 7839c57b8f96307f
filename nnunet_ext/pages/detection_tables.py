"""The tables of objects that were paired by their centres, of their counts and of any types."""

from collections.abc import Mapping, Sequence

from nnunet_ext.evaluation.bootstrap import MIN_GROUPS
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.pages.tables import Table, with_interval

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


def _confusion_rows(detection: Summary) -> list[list[str]]:
    false, *by_type = ([f"{count:,}" for count in row] for row in detection["confusion"])
    rows = [[name, *paired, missed] for name, (missed, *paired) in zip(detection["types"], by_type, strict=True)]
    return [*rows, ["no object", *false[1:], ""]]


def detection_tables(summaries: Mapping[str, Summary], baseline: str, unit: str) -> tuple[list[Table], list[Table]]:
    """The tables of each type, its counts and detection; and then those of differences, means and confusion."""
    models = {name: summary["detection"] for name, summary in summaries.items() if "detection" in summary}
    if not models:
        return [], []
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
    leading = [
        Table(
            "Each type",
            "The F-score is HoVer-Net's, in which a wrong type weighs twice as much as a missed or false object. "
            f"Pooled PQ is CoNIC's. PQ by {unit} is PanNuke's, over the {unit}s whose reference has the type. "
            f"A type that fewer than {MIN_GROUPS} {first['grouped_by']}s have gets no intervals.",
            ["Model", "Type", *headings(*by_type)],
            [
                [name, kind, *cells(row, by_type)]
                for name, figures in typed.items()
                for kind, row in figures["types"].items()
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
            "Detection",
            f"Without regard to types, and with 95% intervals over {first['grouped_by']}s. As in HoVer-Net, objects "
            f"pair if their centres lie within {radius}. An object over ten times that wide, such as a gland, is "
            f"allowed a quarter of its diameter. AJI and PQ are means over {unit}s.",
            ["Model", *headings(*detection)],
            [[name, *cells(figures, detection)] for name, figures in models.items()],
        ),
    ]
    return leading, [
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
            "All types",
            "Accuracy is among the paired objects. mPQ+ and the mean R² are CoNIC's, and mPQ is PanNuke's, without "
            "its mean over tissues.",
            ["Model", *headings(*means)],
            [[name, *cells(figures, means)] for name, figures in typed.items()],
        ),
        Table(
            "Confusion of the types",
            "Each row counts what the objects of one type were taken for. The row of no object has the false ones.",
            ["Model", "Reference", *types, "no object"],
            [[name, *row] for name, figures in typed.items() for row in _confusion_rows(figures)],
        ),
    ]
