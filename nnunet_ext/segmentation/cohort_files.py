"""Writes the files beside a cohort's results: its tables, `scores.json` and `index.html`."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
from PIL import Image

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.colours import error_key, label_colours
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.methods.document import METHODS_FILE
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.pages.charts import FIGURES_FOLDER, Panels, agreement_plots, publish, svg_file
from nnunet_ext.pages.rendering import write_page
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.segmentation import result_folders as names
from nnunet_ext.segmentation.cohort_scores import CohortScores
from nnunet_ext.segmentation.cohort_tables import CohortTables
from nnunet_ext.segmentation.methods_file import methods_text
from nnunet_ext.segmentation.page_tables import (
    compartment_tables,
    patient_tables,
    region_tables,
    score_tables,
    slide_tables,
)
from nnunet_ext.segmentation.record import Entry, Record
from nnunet_ext.segmentation.scoring import read_detections
from nnunet_ext.segmentation.tasks import Method
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY
from nnunet_ext.storage.files import write_json, write_text
from nnunet_ext.storage.outputs import OutputFolder, read_our_json
from nnunet_ext.storage.tables import write_table

_AGREEMENT_PLOTS = {unit: svg_file(f"agreement_by_{unit}") for unit in ("slide", "patient")}
_SCORING_FILES = (names.SCORES_FILE, names.AGREEMENT_FILE, *_AGREEMENT_PLOTS.values())
_PATIENT_FILES = (names.BY_PATIENT_FILE, names.STUDY_FILE)
_EVERY_RUNS_FILES = (names.INDEX_FILE, names.TABLE_FILE)
_COMPARTMENT_FILES = (names.BY_COMPARTMENT_FILE, names.BY_REGION_AND_COMPARTMENT_FILE)
_FILES = (*_EVERY_RUNS_FILES, names.BY_REGION_FILE, *_COMPARTMENT_FILES, *_PATIENT_FILES, *_SCORING_FILES)
# No slide's folder can have one of these.
RESERVED_NAMES = (*_FILES, METHODS_FILE, names.COHORT_FILE, names.CHALLENGE_FOLDER, FIGURES_FOLDER)
_THUMBNAIL_SIDES = {names.PREVIEW_FILE: 560, names.COMPARISON_FILE: 1120}
_MAX_PICTURES = 100
_CONTENTS = {
    names.TABLE_FILE: "a row for each slide",
    names.STUDY_FILE: "a row for each patient, to be joined with clinical data",
    names.BY_PATIENT_FILE: "a row for each class of each patient",
    names.BY_REGION_FILE: "a row for each class in each region",
    names.BY_COMPARTMENT_FILE: "a row for each class in each compartment of each slide",
    names.BY_REGION_AND_COMPARTMENT_FILE: "a row for each class in each compartment of each region",
    names.AGREEMENT_FILE: "the predicted figures beside the annotated ones",
    names.SCORES_FILE: "the pooled scores and the agreement",
    f"{names.CHALLENGE_FOLDER}/": "a table of detections for each slide, as the challenge's script reads them",
    METHODS_FILE: "how these figures were made, for a paper's Methods",
}
_SLIDE_FILES = {
    "outlines": names.OUTLINES_FILE,
    "objects": names.OBJECTS_FILE,
    "detections": names.DETECTIONS_FILE,
    "mask": names.MASK_FILE,
    "summary": names.SUMMARY_FILE,
}


def claim_files(output: Path, record: Record) -> OutputFolder:
    """The folder to write the cohort's files to. It is refused at once if one of them would replace somebody's."""
    tables, written = record.tables, [*_EVERY_RUNS_FILES, METHODS_FILE]
    written += [_challenge_file(entry.name) for entry in record.slides] if tables.camelyon16 else []
    written += _SCORING_FILES if tables.annotations else []
    written += [names.BY_REGION_FILE] if tables.regions else []
    written += [names.BY_COMPARTMENT_FILE] if tables.within else []
    written += [names.BY_REGION_AND_COMPARTMENT_FILE] if tables.within and tables.regions else []
    written += _PATIENT_FILES if tables.names_patients else []
    result_names = [*record.leaving, *(name for entry in record.slides for name in entry.folder_names)]
    has_results = any(read_our_json(output / name / names.SUMMARY_FILE, "notice") for name in result_names)
    earlier = list(_EVERY_RUNS_FILES) if has_results else []
    earlier += [names.SCORES_FILE] if read_our_json(output / names.SCORES_FILE, "slides", "dice_by_slide") else []
    return OutputFolder(output, written, earlier)


def write_cohort_files(
    output: OutputFolder,
    cohort: CohortTables,
    method: Method,
    provenance: Provenance | None,
    warnings: Sequence[str],
    notes: Sequence[str],
    with_pictures: bool,
) -> Summary:
    """Writes the tables and the page, and removes those that no longer apply. Returns the scores, if any."""
    tables, entries = cohort.record.tables, cohort.record.slides
    compared = CohortScores(cohort)
    has_patients = tables.names_patients and any(entry.patients for entry in entries)
    scores = compared.figures() if compared.exist else {}
    if scores:
        with output.writing(names.SCORES_FILE) as file:
            write_json(file, scores)
    else:
        output.remove(names.SCORES_FILE)
    within, has_regions = cohort.in_compartments if entries else None, bool(tables.regions and entries)
    csv_files = {
        names.TABLE_FILE: cohort.by_slide if entries else None,
        names.STUDY_FILE: cohort.study if has_patients else None,
        names.BY_PATIENT_FILE: cohort.by_patient if has_patients else None,
        names.BY_REGION_FILE: cohort.by_region if has_regions else None,
        names.BY_COMPARTMENT_FILE: within.by_slide if within else None,
        names.BY_REGION_AND_COMPARTMENT_FILE: within.by_region if within and has_regions else None,
        names.AGREEMENT_FILE: compared.table if scores else None,
    }
    for name, table in csv_files.items():
        _write_table(output, name, table)
    _write_challenge_files(output, cohort)
    if cohort.summaries:
        with output.writing(METHODS_FILE) as file:
            write_text(file, methods_text(cohort, method, provenance, scores))
    else:
        output.remove(METHODS_FILE)

    errors = [_error_line(entry) for entry in entries if entry.error]
    if errors and tables.annotations:
        errors.append("There are no pooled scores, since figures without those slides would mislead.")
    sections = {
        "Patients": patient_tables(cohort) if has_patients else [],
        "Compartments": compartment_tables(within, has_patients) if within else [],
        "Slides": slide_tables(cohort),
        "Scores": score_tables(scores) if scores else [],
        "Regions": region_tables(cohort) if has_regions else [],
    }
    linked = [name for name, table in csv_files.items() if table is not None]
    linked += [names.SCORES_FILE] if scores else []
    linked += [f"{names.CHALLENGE_FOLDER}/"] if tables.camelyon16 and cohort.summaries else []
    linked += [METHODS_FILE] if cohort.summaries else []
    colours = label_colours(cohort.card.classes, cohort.card.colours)
    with output.writing(names.INDEX_FILE) as file:
        write_page(
            file,
            "slides.html",
            title=f"Slides segmented by {cohort.card.name}" if cohort.card.architecture else "Measured outlines",
            method=method,
            in_regions=bool(tables.regions),
            compartments=cohort.record.compartments,
            notice=RESEARCH_ONLY,
            warnings=[
                *warnings,
                *errors,
                *cohort.warnings(),
                *(f"{entry.name}: {' '.join(entry.warnings)}" for entry in entries if entry.warnings),
            ],
            notes=notes,
            files={name: _CONTENTS[name] for name in linked},
            sections=sections,
            error_key=error_key(len(cohort.card.class_names)),
            class_key={name: colours[label] for name, label in cohort.card.classes.items() if label},
            plots=_agreement_plots(output, compared if scores and with_pictures else None),
            slides=_slides(output.path, cohort) if with_pictures else [],
        )
    return scores


def _error_line(entry: Entry) -> str:
    return f"{entry.name}: {entry.error}" if entry.state == "done" else f"{entry.name}: {entry.state}. {entry.error}"


def _write_table(output: OutputFolder, name: str, table: pd.DataFrame | None) -> None:
    if table is None:
        output.remove(name)
        return
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    with output.writing(name) as file:
        write_table(file, list(table.columns), rows)


def _challenge_file(slide: str) -> str:
    return f"{names.CHALLENGE_FOLDER}/{slide}.csv"


def _write_challenge_files(output: OutputFolder, cohort: CohortTables) -> None:
    """A folder as Camelyon16's script reads it: probability, x and y, with no header."""
    wanted = {_challenge_file(name): name for name in cohort.summaries} if cohort.record.tables.camelyon16 else {}
    for file in (output.path / names.CHALLENGE_FOLDER).glob("*.csv"):
        if _challenge_file(file.stem) not in wanted:
            output.remove(_challenge_file(file.stem))
    for file_name, name in wanted.items():
        detections = read_detections(output.path / name).tolist()
        with output.writing(file_name) as file:
            write_text(file, "".join(f"{probability!r},{x:.0f},{y:.0f}\n" for probability, x, y in detections))


def _agreement_plots(output: OutputFolder, compared: CohortScores | None) -> list[Panels]:
    urls = []
    for unit, name in _AGREEMENT_PLOTS.items():
        pairs = compared.areas(unit) if compared else {}
        if any(len(predicted) > 1 for predicted, _ in pairs.values()):
            urls.append(publish(agreement_plots(unit, pairs), output, name))
        else:
            output.remove(name)
    return urls


def _thumbnails(file: Path) -> list[str]:
    """A preview, or the two halves of a comparison, which a narrow screen shows one above the other."""
    with Image.open(file) as image:
        image.thumbnail((_THUMBNAIL_SIDES[file.name],) * 2)
        edges = np.linspace(0, image.width, 3 if file.name == names.COMPARISON_FILE else 2, dtype=int).tolist()
        return [data_url(image.crop((left, 0, right, image.height))) for left, right in pairwise(edges)]


def _slides(output: Path, cohort: CohortTables) -> list[dict[str, object]]:
    """Each slide's links, and a picture for so many that the page stays small. Those with a warning come first."""
    summaries = cohort.summaries
    ordered = sorted(summaries, key=lambda name: (not summaries[name].all_warnings, name))
    pictured = set(ordered[:_MAX_PICTURES])

    def slide(name: str) -> dict[str, object]:
        summary, present = summaries[name], {file.name for file in (output / name).iterdir()}
        is_compared = bool(summary.scores) and names.COMPARISON_FILE in present
        file = names.COMPARISON_FILE if is_compared else names.PREVIEW_FILE
        urls = _thumbnails(output / name / file) if name in pictured and file in present else []
        links = {
            title: f"{quote(name)}/{own}" for title, own in ({"picture": file} | _SLIDE_FILES).items() if own in present
        }
        shown = {"name": f"{name} ⚠" if summary.all_warnings else name, "urls": urls, "is_wide": is_compared}
        return shown | {"links": links, "made_by": summary.made_by}

    return list(in_order(slide, sorted(summaries)))
