"""The tables of a cohort's page. Each is narrow enough for a laptop with five classes."""

from collections.abc import Callable, Mapping, Sequence

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.reports.figure_tables import Table, figure, with_interval
from nnunet_ext.results.cohort_tables import NOT_SCORED, Row, class_dice
from nnunet_ext.results.tumour_bed import BED_RADIUS

_STROMA_SHARE = "stroma_share_of_tumour_and_stroma"


def slide_tables(slides: Mapping[str, Summary]) -> list[Table]:
    classes = list(next(iter(slides.values()))["classes"])

    def table(title: str, note: str, columns: Sequence[str], cells: Callable[[Summary], Sequence[str]]) -> Table:
        rows = [[_marked(name, summary), *row] for name, summary in slides.items() if (row := cells(summary))]
        return Table(title, note, ["Slide", *columns], rows)

    tables = [
        table(
            "Areas",
            "In mm², with each class's share of the tissue.",
            ["Tissue", *classes],
            lambda summary: [figure(summary["tissue_area_mm2"]), *map(_area, summary["classes"].values())],
        ),
        table(
            "Objects",
            "Their number, and the long axis of the longest. An object is a connected part of a class.",
            classes,
            lambda summary: list(map(_objects, summary["classes"].values())),
        ),
        table(
            "Tumour and stroma",
            f"Stroma is a share of tumour and stroma together. A derived bed is what a disc of radius {BED_RADIUS} µm "
            "cannot reach from outside the tumour.",
            ["Tumour to stroma", "Stroma", "Bed", "Bed (mm²)", "Tumour to stroma in the bed", "Stroma in the bed"],
            _tumour_and_stroma,
        ),
        table(
            "Lymph nodes",
            "By the long axis of the largest deposit, at 0.2 and 2 mm. Cells are not counted. A research figure.",
            ["Largest deposit (mm)", "Category"],
            lambda summary: _node(summary["lymph_node"]),
        ),
        table(
            "Dice by slide",
            "The mean is over the classes that either mask has, however little of them.",
            ["Mean", *classes, "Left out of pooled scores"],
            lambda summary: _dice(summary.get("scores"), classes),
        ),
    ]
    return [each for each in tables if each.rows]


def _marked(name: str, summary: Summary) -> str:
    return f"{name} ⚠" if summary["flags"] or summary["warnings"] else name


def _area(measures: Summary) -> str:
    share = measures["share_of_tissue"]
    return figure(measures["area_mm2"]) + ("" if share is None else f" ({share:.1%})")


def _objects(measures: Summary) -> str:
    longest = measures.get("longest_axis_mm")
    return f"{measures['lesions']:,}" + (f" ({longest:.3g} mm)" if longest else "")


def _tumour_and_stroma(summary: Summary) -> list[str]:
    if not (bed := summary["tumour_bed"]):
        return []
    whole, inside = (
        [figure(ratios["tumour_to_stroma"]), figure(ratios[_STROMA_SHARE], ".1%")]
        for ratios in (summary["ratios"], bed["ratios"])
    )
    return [*whole, bed["source"], figure(bed["area_mm2"]), *inside]


def _node(node: Summary) -> list[str]:
    return [figure(node["largest_deposit_mm"]), node["node_category"]] if node else []


def _dice(scores: Summary | None, classes: Sequence[str]) -> list[str]:
    if not scores:
        return []
    by_class = (_dice_cell(class_dice(scores, name)) for name in classes)
    return [figure(scores["dice"]), *by_class, scores.get("left_out", "")]


def _dice_cell(dice: float | str) -> str:
    return dice if isinstance(dice, str) else figure(dice)


def patient_tables(rows: Sequence[Row]) -> list[Table]:
    """From the rows of `by_patient.csv`."""
    by_patient: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_patient.setdefault(row["patient"], {})[row["class"]] = row
    classes, has_bed = list(dict.fromkeys(row["class"] for row in rows)), any("bed_source" in row for row in rows)
    areas, dice = [], []
    for patient, by_class in by_patient.items():
        first = by_class[classes[0]]
        name = f"{patient} ⚠" if first["flagged_slides"] else patient
        stroma = [figure(first[f"bed_{_STROMA_SHARE}"], ".1%")] if has_bed else []
        areas.append([name, str(first["slides"]), *map(_area, by_class.values()), *stroma])
        if scored := max(row.get("scored_slides", 0) for row in by_class.values()):
            dice.append([name, str(scored), *(_dice_cell(row.get("dice", NOT_SCORED)) for row in by_class.values())])
    columns = ["Patient", "Slides", *classes]
    tables = [
        Table(
            "Areas by patient",
            "In mm², summed over the patient's slides.",
            [*columns, *(["Stroma in the bed"] if has_bed else [])],
            areas,
        ),
        Table("Dice by patient", "From areas summed over the patient's scored slides.", columns, dice),
    ]
    return [each for each in tables if each.rows]


def score_tables(scores: Summary) -> list[Table]:
    figures = {"Mean Dice by slide": scores["dice_by_slide"]["mean"], "Pooled Dice": scores["pooled_dice"]}
    note = f"On the {scores['slides']} slides of this run that are not left out."
    if challenge := scores.get("camelyon16"):
        figures |= {"Lesion FROC": challenge["froc"], "Slide AUC": challenge["slide_auc"]}
        note += f" Left out of the FROC, as in the challenge: {', '.join(challenge['excluded_from_froc']) or 'none'}."
    rows = [[name, figure(value)] for name, value in figures.items()]
    tables = [Table("Against the annotations", note, ["Metric", "Value"], rows)]
    for unit, by_class in scores["agreement"].items():
        rows = [
            [name, str(each["n"]), figure(each["bias"], "+.3g"), _limits(each["limits"]), with_interval(each["icc"])]
            for name, each in by_class.items()
        ]
        note = "Predicted minus annotated area. The ICC is of absolute agreement, and its interval needs five."
        columns = ["Class", f"{unit.capitalize()}s", "Bias (mm²)", "95% limits of agreement", "ICC (95% interval)"]
        tables.append(Table(f"Agreement of areas, by {unit}", note, columns, rows))
    return tables


def _limits(limits: Sequence[float] | None) -> str:
    return "absent" if limits is None else f"{limits[0]:+.3g} to {limits[1]:+.3g}"
