"""The tables of a cohort's page. Each is narrow enough for a laptop with five classes, and shown if it has rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.profile_use import ProfileUse
from nnunet_ext.methods.scores import about_resampling
from nnunet_ext.pages.tables import Table, figure, with_interval
from nnunet_ext.segmentation import result_folders as files
from nnunet_ext.segmentation.cohort_tables import NOT_SCORED, CohortTables, class_dice
from nnunet_ext.segmentation.compartment_tables import CompartmentTables
from nnunet_ext.segmentation.page_cells import (
    MAX_ROWS,
    Rows,
    area_and_share,
    area_cell,
    bounded_table,
    cell,
    density_cell,
    first_units,
    objects_cell,
    ratio_cells,
)
from nnunet_ext.segmentation.summary import Scores, SlideSummary
from nnunet_ext.segmentation.tumour_bed import BED_RADIUS

_EACH_SUMMARY = f"the slides' own {files.SUMMARY_FILE}"
_RATIO_HEADINGS = ["Tumour to stroma", "Stroma"]
_BED_HEADINGS = ["Bed", "Bed (mm²)", "Tumour to stroma in the bed", "Stroma in the bed"]
_NODE_HEADINGS = ["Largest deposit (mm)", "Category"]
_ABOUT_STROMA = "Stroma is a share of tumour and stroma together."
_ABOUT_THE_CUT = "The usual cut at 50% comes from the one field with most stroma, which a bed's mean is not."


def slide_tables(cohort: CohortTables) -> list[Table]:
    """The tables with a row for each slide that has such figures."""
    classes = cohort.card.class_names
    an_object = "a connected part of a class" if cohort.card.architecture else "what one outline encloses"

    def table(
        title: str,
        note: str,
        columns: Sequence[str],
        cells: Callable[[SlideSummary], Sequence[str]],
        file: str = files.TABLE_FILE,
    ) -> Table:
        rows = (
            [f"{name} ⚠" if summary.all_warnings else name, *row]
            for name, summary in sorted(cohort.summaries.items())
            if (row := cells(summary))
        )
        return bounded_table(title, note, ["Slide", *columns], rows, file)

    return [
        table(
            "Areas",
            "In mm², with each class's share of the tissue.",
            ["Tissue", *classes],
            lambda summary: [
                area_cell(summary.tissue_area_mm2),
                *(area_and_share(measures.area_mm2, measures.share_of_tissue) for measures in summary.classes.values()),
            ],
        ),
        table(
            "Ink and edges",
            "In mm². They are left out, and so is the tissue under them.",
            ["On the slide", "Tissue under them"],
            lambda summary: (
                [area_cell(summary.tissue.ink_mm2), area_cell(summary.tissue_under_ink_mm2)]
                if summary.tissue and summary.tissue.ink_mm2
                else []
            ),
            _EACH_SUMMARY,
        ),
        table(
            "Objects",
            f"Their number, and the long axis of the longest. An object is {an_object}.",
            classes,
            lambda summary: [objects_cell(own.objects, own.longest_axis_mm) for own in summary.classes.values()],
        ),
        table(
            "Tumour and stroma",
            f"{_ABOUT_STROMA} A derived bed is what a disc of radius {BED_RADIUS} µm "
            f"cannot reach from outside the tumour. {_ABOUT_THE_CUT}",
            [*_RATIO_HEADINGS, *_BED_HEADINGS],
            _tumour_and_stroma,
        ),
        table(
            "Lymph nodes",
            "By the long axis of the largest deposit, at 0.2 and 2 mm. Cells are not counted. A research figure.",
            _NODE_HEADINGS,
            lambda summary: list(map(cell, summary.lymph_node.values())),
        ),
        table(
            "Dice by slide",
            "The mean is over the classes that either mask has, however little of them.",
            ["Mean", *classes, "Left out of pooled scores"],
            lambda summary: _dice(summary.scores, classes),
        ),
        table(
            "Colour profiles",
            "The change is what converting does, or would do, to the usual colours of H&E, in levels of 255.",
            ["Profile", "Outcome", "Change"],
            lambda summary: _profile(summary.colour_profile),
            _EACH_SUMMARY,
        ),
    ]


def _profile(use: ProfileUse | None) -> list[str]:
    return [use.name or "none", use.outcome, figure(use.change, "d")] if use and use.note else []


def _tumour_and_stroma(summary: SlideSummary) -> list[str]:
    bed = summary.tumour_bed
    return [*ratio_cells(summary.ratios), bed.source, area_cell(bed.area_mm2), *ratio_cells(bed.ratios)] if bed else []


def _dice(scores: Scores | None, classes: Sequence[str]) -> list[str]:
    if not scores:
        return []
    return [figure(scores.dice), *(cell(class_dice(scores, name)) for name in classes), scores.left_out]


def region_tables(cohort: CohortTables) -> list[Table]:
    """The figures of each region, from the rows of `by_region.csv`."""
    table = cohort.by_region[cohort.by_region["region"] != ""]
    patient = ["Patient"] if any(entry.cores for entry in cohort.record.slides) else []
    named = [
        (
            [
                f"{first['slide']}{' ⚠' if first['flags'] else ''}: {first['region']}",
                *(first["patient"] for _ in patient),
            ],
            rows,
        )
        for rows in first_units(table, len(cohort.card.class_names))
        for first in rows[:1]
    ]
    note = "Regions may overlap. An object that an edge cuts is counted where its centre lies."
    return _tables_by("region", note, ["Slide and region", *patient], named, cohort, files.BY_REGION_FILE)


def patient_tables(cohort: CohortTables) -> list[Table]:
    """The figures of each patient, from the rows of `by_patient.csv`."""
    classes, file = cohort.card.class_names, files.BY_PATIENT_FILE
    patients = first_units(cohort.by_patient, len(classes))
    named = [([_patient(rows[0]), str(rows[0]["slides"])], rows) for rows in patients]
    note = "From the sums over the patient's slides or cores."
    tables = _tables_by("patient", note, ["Patient", "Slides"], named, cohort, file)
    if "dice" in cohort.by_patient:
        scored = cohort.by_patient[
            cohort.by_patient["dice"].notna().groupby(cohort.by_patient["patient"]).transform("any")
        ]
        note = "From areas summed over the patient's scored slides."
        dice = map(_patients_dice, first_units(scored, len(classes)))
        tables.append(bounded_table("Dice by patient", note, ["Patient", "Slides", *classes], dice, file))
    return tables


def _patient(row: Mapping[str, Any]) -> str:
    return f"{row['patient']}{' ⚠' if row['flagged_slides'] else ''}" + (
        f", lacking {row['lacks']}" if row["lacks"] else ""
    )


def _patients_dice(rows: Rows) -> list[str]:
    slides = max(row["scored_slides"] for row in rows if pd.notna(row["dice"]))
    return [
        _patient(rows[0]),
        str(slides),
        *(NOT_SCORED if pd.isna(row["dice"]) else cell(row["dice"]) for row in rows),
    ]


def _tables_by(
    unit: str,
    note: str,
    first_columns: Sequence[str],
    named: Sequence[tuple[list[str], Rows]],
    cohort: CohortTables,
    file: str,
) -> list[Table]:
    """What regions and patients have in common. `named` pairs the first cells of each with its rows."""
    classes, meaning = cohort.card.class_names, cohort.interpretation

    def table(title: str, about: str, columns: Sequence[str], cells: Callable[[Rows], Sequence[str]]) -> Table:
        rows = ([*name, *([""] * len(columns) if pd.isna(own[0]["area_mm2"]) else cells(own))] for name, own in named)
        return bounded_table(f"{title} by {unit}", f"{about} {note}", [*first_columns, *columns], rows, file)

    tables = [
        table(
            "Areas",
            "In mm², with each class's share of the tissue.",
            ["Tissue", *classes],
            lambda rows: [
                area_cell(rows[0]["tissue_area_mm2"]),
                *(area_and_share(row["area_mm2"], row["share_of_tissue"]) for row in rows),
            ],
        ),
        table(
            "Objects",
            "Their number, and the long axis of the longest.",
            classes,
            lambda rows: [objects_cell(row["objects"], row["longest_axis_mm"]) for row in rows],
        ),
    ]
    if meaning.has_ratios:
        columns = [*_RATIO_HEADINGS, *(_BED_HEADINGS if unit == "patient" else [])]
        tables.append(
            table("Tumour and stroma", _ABOUT_STROMA, columns, lambda rows: ratio_cells(rows[0]) + _bed(rows[0]))
        )
    if meaning.lymph_nodes:
        tables.append(
            table(
                "Lymph nodes",
                "By the long axis of the largest deposit.",
                _NODE_HEADINGS,
                lambda rows: [cell(rows[0]["largest_deposit_mm"]), rows[0]["node_category"]],
            )
        )
    return tables


def _bed(row: Mapping[str, Any]) -> list[str]:
    return [row["bed_source"], area_cell(row["bed_area_mm2"]), *ratio_cells(row, "bed_")] if "bed_source" in row else []


def compartment_tables(within: CompartmentTables, has_patients: bool) -> list[Table]:
    """The density of each class in each compartment, by patient or else by slide, and the patients' ratios."""
    unit, table = ("patient", within.by_patient) if has_patients else ("slide", within.by_slide)
    known = table[table["objects"].notna()].sort_values(unit, kind="stable")
    rows = (
        [f"{own[0][unit]}: {own[0]['compartment']}", area_cell(own[0]["compartment_area_mm2"]), *map(density_cell, own)]
        for own in first_units(known, len(within.classes))
    )
    note = "Objects per mm² of the compartment's tissue, and their number."
    note += " The zones around the tumour bed overlap the other compartments." if within.compartments.zones else ""
    columns = [f"{unit.capitalize()} and compartment", "mm²", *within.classes]
    file = files.STUDY_FILE if has_patients else files.BY_COMPARTMENT_FILE
    tables = [bounded_table(f"Densities by {unit}", note, columns, rows, file)]
    if has_patients and within.compartments.has_ratios:
        study = within.study_columns(()).sort_index().head(MAX_ROWS + 1)
        ratios = (
            [str(patient), *ratio_cells(row, "compartment_"), *ratio_cells(row, "compartment_bed_")]
            for patient, row in study.to_dict("index").items()
        )
        title, note = "Tumour and stroma of the compartments, by patient", f"{_ABOUT_STROMA} {_ABOUT_THE_CUT}"
        tables.append(bounded_table(title, note, ["Patient", *_RATIO_HEADINGS, *_BED_HEADINGS[2:]], ratios, file))
    return tables


def score_tables(scores: Summary) -> list[Table]:
    """The pooled scores and the agreement, from the content of `scores.json`."""
    intervals = scores["intervals"]
    rows = [["Mean Dice by slide", with_interval(intervals["dice_by_slide"])]]
    rows += [["Pooled Dice", with_interval(intervals["pooled_dice"])]]
    note = f"On the {scores['slides']} scored slides that are not left out. "
    note += about_resampling(intervals["groups"], intervals["grouped_by"])
    if challenge := scores.get("camelyon16"):
        rows += [["Lesion FROC", figure(challenge["froc"])], ["Slide AUC", figure(challenge["slide_auc"])]]
        note += f" Left out of the FROC, as in the challenge: {', '.join(challenge['excluded_from_froc']) or 'none'}."
    tables = [Table("Against the annotations", note, ["Metric", "Value"], rows)]
    for unit in scores["agreement"]:
        tables += _agreement_tables(scores, unit)
    return tables


def _agreement_tables(scores: Summary, unit: str) -> list[Table]:
    rows, categories = [], []
    for name, figures in scores["agreement"][unit].items():
        rows.append(_agreement_row(f"{name}: share of tissue", figures["share"], "+.1%"))
        rows.append(_agreement_row(f"{name}: objects a slide", figures["objects"], "+.3g"))
        rows.append(_agreement_row(f"{name}: mm² a slide", figures, "+.3g"))
    if stroma := scores["stroma_agreement"].get(unit):
        rows.append(_agreement_row("Stroma percentage", stroma, "+.1%"))
        categories.append(["Stroma over 50%", str(stroma["n"]), figure(stroma["kappa"]), ""])
    if node := scores["node_agreement"].get(unit):
        categories.append(["Lymph node", str(node["n"]), figure(node["kappa"]), figure(node["weighted_kappa"])])
    note = "Predicted minus annotated, within what was scored. "
    note += "The ICC is of absolute agreement, and its interval needs five."
    counted = f"{unit.capitalize()}s"
    return [
        Table(
            f"Agreement, by {unit}",
            note,
            ["Figure", counted, "Bias", "95% limits of agreement", "ICC (95% interval)"],
            rows,
        ),
        Table(
            f"Agreement of categories, by {unit}",
            "Cohen's kappa, also with quadratic weights." + (f" {_ABOUT_THE_CUT}" if stroma else ""),
            ["Category", counted, "Kappa", "Weighted kappa"],
            categories,
        ),
    ]


def _agreement_row(title: str, figures: Summary, style: str) -> list[str]:
    limits = "absent" if figures["limits"] is None else " to ".join(figure(each, style) for each in figures["limits"])
    return [title, str(figures["n"]), figure(figures["bias"], style), limits, with_interval(figures["icc"])]
