"""The cohort's `index.html`, its tables and `scores.json`."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.models.card import ModelCard
from nnunet_ext.reports import plots
from nnunet_ext.reports.charts import publish, svg_file
from nnunet_ext.reports.pages import write_page
from nnunet_ext.reports.slide_tables import patient_tables, score_tables, slide_tables
from nnunet_ext.results.cohort_tables import (
    CohortTables,
    Row,
    about_scores,
    agreement_figures,
    paired_areas,
    warnings_of,
)
from nnunet_ext.results.interpreting import Interpretation
from nnunet_ext.results.result_folders import (
    AGREEMENT_FILE,
    BY_PATIENT_FILE,
    BY_REGION_FILE,
    COMPARISON_FILE,
    INDEX_FILE,
    OBJECTS_FILE,
    PREVIEW_FILE,
    SCORES_FILE,
    TABLE_FILE,
    summaries_in,
)
from nnunet_ext.results.scoring import AnnotationStamps
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY
from nnunet_ext.storage.files import write_json
from nnunet_ext.storage.outputs import OutputFolder, json_signature, page_signature
from nnunet_ext.storage.tables import write_table

_AGREEMENT_PLOTS = {unit: svg_file(f"agreement_by_{unit}") for unit in ("slide", "patient")}
SCORING_FILES = (SCORES_FILE, AGREEMENT_FILE, *_AGREEMENT_PLOTS.values())
INDEX_SIGNATURES: dict[str, str | None] = dict.fromkeys([BY_REGION_FILE, BY_PATIENT_FILE, *SCORING_FILES]) | {
    INDEX_FILE: page_signature("<h1>Slides segmented by "),
    TABLE_FILE: r"slide,tissue_area_mm2,[^\n]*,path,(error,)?notice\n",
    SCORES_FILE: json_signature("slides", "dice_by_slide"),
}
_LAST_COLUMNS = ("flagged_slides", "flags", "warning", "path", "error", "notice")
_THUMBNAIL_SIDES = {PREVIEW_FILE: 560, COMPARISON_FILE: 1120}


@dataclass(frozen=True)
class CohortRun:
    """What one run of `segment` did. `patient_of` is by result folder, and has those of earlier runs too."""

    card: ModelCard
    summaries: Mapping[str, Summary]
    interpretation: Interpretation
    patient_of: Mapping[str, str]
    scores: Summary
    failures: Sequence[FileError]
    notes: Sequence[str]


def write_index(output: OutputFolder, run: CohortRun) -> Summary:
    """Covers this run's slides, and those that earlier runs segmented in the same way. Returns the whole scores."""
    first, present = next(iter(run.summaries.values())), summaries_in(output.path)
    listed = {
        name: run.interpretation.applied_to(output.path / name, summary)
        for name, summary in present.items()
        if _is_like(summary, first)
    }
    _drop_outdated_scores(listed, run.summaries)
    cohort, warnings = CohortTables(listed, run.patient_of, run.interpretation), list(map(str, run.failures))
    failed = [{"slide": Path(each.path).name, "path": str(each.path), "error": each.problem} for each in run.failures]
    patients = [] if run.failures else list(cohort.by_patient())
    if run.failures and run.patient_of:
        warnings.append("There is no table of patients, since sums without the failed slides would mislead.")
    compared = list(cohort.against_annotations(list(run.summaries))) if run.scores else []
    _write_rows(output, TABLE_FILE, [row | {"notice": RESEARCH_ONLY} for row in (*cohort.by_slide(), *failed)])
    _write_rows(output, BY_REGION_FILE, list(cohort.by_region()))
    _write_rows(output, BY_PATIENT_FILE, patients)
    _write_rows(output, AGREEMENT_FILE, compared)
    scores = run.scores and run.scores | {"agreement": agreement_figures(compared)}
    if scores:
        with output.writing(SCORES_FILE) as file:
            write_json(file, scores)
    else:
        output.remove(SCORES_FILE)
    with output.writing(INDEX_FILE) as file:
        write_page(
            file,
            "slides.html",
            title=f"Slides segmented by {run.card.name}",
            card=run.card,
            settings=first["settings"],
            in_regions="regions" in first,
            notice=RESEARCH_ONLY,
            warnings=[
                *warnings,
                *about_scores(listed),
                *(f"{name}: {' '.join(own)}" for name in listed if (own := warnings_of(listed[name]))),
            ],
            notes=run.notes,
            unlisted=sorted(present.keys() - listed.keys()),
            tables=[*slide_tables(listed), *patient_tables(patients), *(score_tables(scores) if scores else [])],
            plots=_agreement_plots(output, compared),
            pictures=_pictures(output.path, listed),
        )
    return scores


def _is_like(summary: Summary, other: Summary) -> bool:
    """A result of 0.1.0 records no clean-up. It is listed, and carries a warning."""
    same_model = all(summary["model"][key] == other["model"][key] for key in ("digest", "labels"))
    same_extent = ("regions" in summary) == ("regions" in other)
    return same_model and same_extent and summary["settings"].items() <= other["settings"].items()


def _drop_outdated_scores(listed: Mapping[str, Summary], of_this_run: Mapping[str, Summary]) -> None:
    """A score stays only while its annotation is unchanged, and was read by the same rules as this run's."""
    stamps = AnnotationStamps()
    current = {name: stamps.current_scores(summary) for name, summary in listed.items()}
    rules = {scores["reference"]["rules"] for name, scores in current.items() if scores and name in of_this_run}
    for name, scores in current.items():
        if scores is None or (rules and scores["reference"]["rules"] not in rules):
            listed[name].pop("scores", None)


def _write_rows(output: OutputFolder, name: str, rows: Sequence[Row]) -> None:
    """With no rows, an earlier run's table goes, as it would be out of date."""
    if not rows:
        output.remove(name)
        return
    used = dict.fromkeys(itertools.chain(*rows))
    columns = [each for each in used if each not in _LAST_COLUMNS] + [each for each in _LAST_COLUMNS if each in used]
    with output.writing(name) as file:
        write_table(file, columns, rows)


def _agreement_plots(output: OutputFolder, compared: Sequence[Row]) -> list[str]:
    pairs, urls = paired_areas(compared), []
    for unit, name in _AGREEMENT_PLOTS.items():
        if any(len(predicted) > 1 for predicted, _ in pairs.get(unit, {}).values()):
            urls.append(publish(plots.agreement_plots(unit, pairs[unit]), output, name))
        else:
            output.remove(name)
    return urls


def _pictures(output: Path, listed: Mapping[str, Summary]) -> list[dict[str, object]]:
    def picture(name: str) -> dict[str, object]:
        is_compared = "scores" in listed[name] and (output / name / COMPARISON_FILE).is_file()
        file = COMPARISON_FILE if is_compared else PREVIEW_FILE
        with Image.open(output / name / file) as image:
            image.thumbnail((_THUMBNAIL_SIDES[file],) * 2)
            shown = {"name": name, "link": quote(name), "file": file, "url": data_url(image), "is_wide": is_compared}
        return shown | {"has_objects": (output / name / OBJECTS_FILE).is_file()}

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(picture, [name for name in listed if (output / name / PREVIEW_FILE).is_file()]))
