"""Writes a report: one HTML file, with the same figures as CSV, JSON, Markdown and LaTeX beside it."""

import json
import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from nnunet_ext.comparison import plots
from nnunet_ext.comparison.methods_file import Study, methods_text
from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.comparison.sections import section_files, write_section
from nnunet_ext.comparison.whole_slide_tables import (
    SlideScore,
    dice_cells,
    whole_slide_figures,
    whole_slide_rows,
    whole_slide_tables,
)
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.summary import FORMAT_VERSION, counts_by, number
from nnunet_ext.methods.document import METHODS_FILE
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.pages.charts import publish, svg_file
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.pages.tables import Table, figure, write_markdown_and_latex
from nnunet_ext.runtime.versions import versions_of
from nnunet_ext.storage.files import flattened, write_text
from nnunet_ext.storage.outputs import read_our_json

REPORT_FILE = "report.html"
_TABLE_FILES = ("comparison.csv", "cases.csv", "slides.csv", "patients.csv", "tables.md", "tables.tex")
_TEXT_FILES = (REPORT_FILE, "report.json", *_TABLE_FILES)
_WHOLE_SLIDES_FILE = "whole_slides.csv"
_CURVES_FILE = svg_file("learning_curves")
_PLACE_COLUMNS = ("set", "model", "case", "slide", "patient", "fold", "class")
_SCORE_COLUMNS = ("tp", "fp", "fn", "dice", "hd95", "surface_dice", "weight", "case_dice")
_COUNT_COLUMNS = ("reference_objects", "predicted_objects")


def claim_report_folder(path: Path, sets: Sequence[str], cases: Sequence[str]) -> ReportFolder:
    """The folder for a report on these `sets` that shows the named `cases`."""
    names = [*_TEXT_FILES, METHODS_FILE, _CURVES_FILE, _WHOLE_SLIDES_FILE, *section_files(sets, cases)]
    holds_report = read_our_json(path / "report.json", "title", "warnings")
    return ReportFolder(path, names, _TEXT_FILES if holds_report else ())


@dataclass(frozen=True)
class ReportContent:
    """Everything that a report shows. `named_cases` are those that the user asked to see."""

    title: str
    study: Study
    warnings: Sequence[str]
    commands: Sequence[str]
    dataset_settings: dict[str, Any]
    named_cases: Sequence[str]
    whole_slides: Sequence[SlideScore]
    paper_tables: Sequence[Table]


def write_report(report: ReportContent, folder: ReportFolder) -> Path:
    """Writes all the files of a report, and returns the path of its page."""
    versions = {"Python": platform.python_version()} | versions_of("nnunetv2", "torch")
    shipped = {model.name: report.study.cleanup_of(model) for model in report.study.models}
    models = {model.name: _training_of(model, shipped[model.name]) for model in report.study.models}
    whole_slides = whole_slide_figures(report.whole_slides)
    content = {
        "format_version": FORMAT_VERSION,
        "title": report.title,
        "warnings": report.warnings,
        "sets": {comparison.key: comparison.summaries for comparison in report.study.comparisons},
        "whole_slides": whole_slides,
        "models": models,
        "versions": versions,
        "commands": report.commands,
    }
    folder.write_json("report.json", content)
    _write_csv_files(report, folder)
    with folder.writing(METHODS_FILE) as file:
        write_text(file, methods_text(report.study, whole_slides, report.warnings, versions, report.commands))

    has_one_model = len({entry.name for comparison in report.study.comparisons for entry in comparison.entries}) == 1
    colours = report.dataset_settings.get("colours", {})
    sections = [write_section(each, colours, report.named_cases, folder) for each in report.study.comparisons]
    titled = [
        replace(table, title=f"{section.comparison.title}: {table.title}")
        for section in sections
        for table in section.all_tables(has_one_model)
    ]
    slide_tables = whole_slide_tables(whole_slides)
    cleanups, training = _cleanup_table(shipped), _training_table(models)
    tables = [*titled, *slide_tables, *report.paper_tables, cleanups, training]
    write_markdown_and_latex(folder, tables, report.warnings)
    return folder.write_page(
        REPORT_FILE,
        "report.html",
        title=report.title,
        date=time.strftime("%Y-%m-%d"),
        report=report,
        sections=sections,
        has_one_model=has_one_model,
        whole_slides=slide_tables,
        training=training,
        cleanups=cleanups,
        curves=publish(plots.learning_curves(report.study.models), folder, _CURVES_FILE),
        versions=versions,
        trainings={name: provenance.training for name, provenance in report.study.provenances.items()},
        dataset_settings=_spelt(report.dataset_settings),
    )


def _training_table(models: Mapping[str, dict[str, Any]]) -> Table:
    rows = []
    for name, model in models.items():
        folds = f"{len(model['folds'])} (no. {', '.join(map(str, model['folds']))})"
        batch = f"{model['batch_size'] or 'unknown'} of {' × '.join(map(str, model['patch_size']))}"
        steps = "unknown" if model["steps"] is None else f"{model['steps']:,.0f}"
        course = [batch, f"{model['epochs']:.0f}", steps, figure(model["seconds"] / 60, ".1f")]
        rows.append([name, model["trainer"], folds, figure(model["parameters"] / 1e6, ".2f"), *course])
    note = "Epochs, steps and time are means over the folds. Time is of whatever device each model was trained on."
    columns = ["Model", "Trainer", "Finished folds", "Parameters (M)", "Batch", "Epochs", "Steps", "Minutes a fold"]
    return Table("Size and training time", note, columns, rows)


def _cleanup_table(cleanups: Mapping[str, Cleanup]) -> Table:
    unit = "µm²" if next(iter(cleanups.values())).unit == "um2" else "px"
    return Table(
        "The clean-up that each model ships with",
        "It was chosen on all finished folds, or is the default. Test sets, slides and exports use it.",
        ["Model", "Class", "Threshold", f"Smallest object ({unit})", f"Largest filled hole ({unit})"],
        [
            [model, name, f"{each.threshold:g}", f"{each.min_size:,.1f}", f"{each.max_hole:,.1f}"]
            for model, cleanup in cleanups.items()
            for name, each in cleanup.classes.items()
        ],
    )


def _spelt(settings: dict[str, Any]) -> str:
    given = {key: value for key, value in flattened(settings).items() if value is not None}
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items())


def _training_of(model: TrainedModel, cleanup: Cleanup) -> dict[str, Any]:
    folds, histories = model.folds, [fold.history for fold in model.folds]
    steps = [history.steps for history in histories]
    return {
        "trainer": model.trainer,
        "plans": model.plans_name,
        "folds": [fold.number for fold in folds],
        "parameters": histories[0].parameters,
        "patch_size": histories[0].patch_size,
        "batch_size": histories[0].batch_size,
        "epochs": fmean(len(history.epochs) for history in histories),
        "steps": fmean(filter(None, steps)) if all(steps) else None,
        "seconds": fmean(history.seconds for history in histories),
        "recipe": model.recipe,
        "versions": folds[0].record.get("versions", {}),
        "cleanup": cleanup.model_dump(),
    }


def _write_csv_files(report: ReportContent, folder: ReportFolder) -> None:
    comparisons = report.study.comparisons
    folder.write_csv("comparison.csv", (row for each in comparisons for row in _summary_rows(each)))
    case_rows = (row for each in comparisons for row in _case_rows(each))
    has_objects = any(entry.scores.detections for comparison in comparisons for entry in comparison.entries)
    counts = _COUNT_COLUMNS if has_objects else ()
    folder.write_csv("cases.csv", case_rows, [*_PLACE_COLUMNS, *_SCORE_COLUMNS, *counts])
    folder.write_csv("slides.csv", (row for each in comparisons for row in _pooled_rows(each, "slide")))
    rules = comparisons[0].rules
    has_patients = rules.group == "patient"
    if has_patients:
        folder.write_csv("patients.csv", (row for each in comparisons for row in _pooled_rows(each, "patient")))
    else:
        folder.remove("patients.csv")
    if report.whole_slides:
        folder.write_csv(_WHOLE_SLIDES_FILE, whole_slide_rows(report.whole_slides, rules.class_names[1:], has_patients))
    else:
        folder.remove(_WHOLE_SLIDES_FILE)


def _summary_rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    for name, summary in comparison.summaries.items():
        figures = {key: value for key, value in flattened(summary).items() if not isinstance(value, list)}
        yield {"set": comparison.key, "model": name, **figures}


def _pooled_rows(comparison: Comparison, unit: str) -> Iterator[dict[str, object]]:
    for entry in comparison.entries:
        for name, counts in counts_by(unit, entry.scores).items():
            place = {"set": comparison.key, "model": entry.name, unit: name}
            yield place | dice_cells(counts, comparison.rules.class_names[1:])


def _case_rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    for entry in comparison.entries:
        scores, fold_of = entry.scores, entry.predictions.fold_of or {}
        dice, case_dice = overlap.dice(scores.counts), overlap.foreground_dice(scores.counts)
        for label, name in enumerate(comparison.rules.class_names[1:], start=1):
            for row, case in enumerate(scores.references):
                patient = case.patient if comparison.rules.group == "patient" else None
                place = (comparison.key, entry.name, case.name, case.slide, patient, fold_of.get(case.name), name)
                figures = (dice[row, label], scores.hd95[row, label - 1], scores.surface_dice[row, label - 1])
                cells = (*scores.counts[row, label].tolist(), *map(_cell, figures), case.weight, _cell(case_dice[row]))
                values = dict(zip((*_PLACE_COLUMNS, *_SCORE_COLUMNS), (*place, *cells), strict=True))
                if found := scores.detections.get(case.name):
                    counts = (int(found.reference_counts[label - 1]), int(found.predicted_counts[label - 1]))
                    values.update(zip(_COUNT_COLUMNS, counts, strict=True))
                yield values


def _cell(value: float) -> float | str:
    return "absent" if number(value) is None else round(float(value), 6)
