"""Writes a report: one HTML file, with the same figures as CSV, JSON, Markdown and LaTeX beside it."""

import itertools
import json
import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunet_ext.comparison import plots
from nnunet_ext.comparison.examples import Examples
from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.comparison.whole_slide_tables import (
    SlideScore,
    dice_cells,
    whole_slide_figures,
    whole_slide_rows,
    whole_slide_tables,
)
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.summary import FORMAT_VERSION, counts_by, number
from nnunet_ext.imaging.colours import ERROR_COLOURS
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.pages.charts import publish, svg_file
from nnunet_ext.pages.rendering import write_page
from nnunet_ext.pages.tables import Table, summary_tables, write_markdown_and_latex
from nnunet_ext.storage.files import flattened, write_json
from nnunet_ext.storage.outputs import OutputFolder, read_our_json
from nnunet_ext.storage.tables import write_table

REPORT_FILE = "report.html"
_TABLE_FILES = ("comparison.csv", "cases.csv", "slides.csv", "patients.csv", "tables.md", "tables.tex")
_TEXT_FILES = (REPORT_FILE, "report.json", *_TABLE_FILES)
_WHOLE_SLIDES_FILE = "whole_slides.csv"
_CURVES_FILE = svg_file("learning_curves")
_CASE_COLUMNS = (
    "set",
    "model",
    "case",
    "slide",
    "patient",
    "fold",
    "class",
    "tp",
    "fp",
    "fn",
    "dice",
    "hd95",
    "surface_dice",
    "weight",
    "case_dice",
)


def claim_report_folder(path: Path, sets: Sequence[str], cases: Sequence[str]) -> OutputFolder:
    """The folder for a report on these `sets` that shows the named `cases`."""
    charts = [svg_file(f"{kind}_{key}") for kind in ("dice", "confusion") for key in sets]
    names = [*_TEXT_FILES, *charts, _CURVES_FILE, _WHOLE_SLIDES_FILE, *map(_case_file, cases)]
    holds_report = read_our_json(path / "report.json", "title", "warnings")
    return OutputFolder(path, names, _TEXT_FILES if holds_report else ())


def _case_file(case: str) -> str:
    return svg_file(f"case_{case}")


@dataclass(frozen=True)
class ReportContent:
    """`named_cases` are those that the user asked to see."""

    title: str
    models: Sequence[TrainedModel]
    comparisons: Sequence[Comparison]
    warnings: Sequence[str]
    commands: Sequence[str]
    dataset_settings: dict[str, Any]
    cleanups: Mapping[str, Cleanup]
    named_cases: Sequence[str] = ()
    whole_slides: Sequence[SlideScore] = ()
    paper_tables: Sequence[Table] = ()

    def tables(self, comparison: Comparison) -> list[Table]:
        summaries = {entry.name: entry.summary for entry in comparison.entries}
        return summary_tables(summaries, comparison.baseline, comparison.unit)


def write_report(report: ReportContent, folder: OutputFolder) -> Path:
    versions = {"Python": platform.python_version()} | {
        name: version(name) for name in ("nnunet-ext", "nnunetv2", "torch")
    }
    models: dict[str, dict[str, Any]] = {
        model.name: _training_of(model) | {"cleanup": report.cleanups[model.name].model_dump()}
        for model in report.models
    }
    cleanups = _cleanup_table(report.cleanups)
    training = Table(
        "Size and training time",
        "Time is the sum of the epochs, as a mean over folds, on whatever device each model was trained on.",
        ["Model", "Trainer", "Finished folds", "Parameters (M)", "Epochs", "Minutes a fold"],
        [
            [
                name,
                m["trainer"],
                f"{len(m['folds'])} (no. {', '.join(map(str, m['folds']))})",
                f"{m['parameters'] / 1e6:.2f}",
                f"{m['epochs']:.0f}",
                f"{m['seconds'] / 60:.1f}",
            ]
            for name, m in models.items()
        ],
    )
    whole_slides = whole_slide_figures(report.whole_slides)
    sets = {each.key: {entry.name: entry.summary for entry in each.entries} for each in report.comparisons}
    content = {
        "format_version": FORMAT_VERSION,
        "title": report.title,
        "warnings": report.warnings,
        "sets": sets,
        "whole_slides": whole_slides,
        "models": models,
    }
    with folder.writing("report.json") as file:
        write_json(file, content | {"versions": versions, "commands": report.commands})
    _write_csv_files(report, folder)

    tables = [
        replace(table, title=f"{each.title}: {table.title}")
        for each in report.comparisons
        for table in report.tables(each)
    ]
    tables += whole_slide_tables(whole_slides)
    write_markdown_and_latex(folder, [*tables, *report.paper_tables, cleanups, training], report.warnings)
    with folder.writing(REPORT_FILE) as file:
        write_page(
            file,
            "report.html",
            title=report.title,
            date=time.strftime("%Y-%m-%d"),
            report=report,
            sections=[_section(report, each, folder) for each in report.comparisons],
            error_colours=ERROR_COLOURS,
            whole_slides=whole_slide_tables(whole_slides),
            training=training,
            cleanups=cleanups,
            curves=publish(plots.learning_curves(report.models), folder, _CURVES_FILE),
            versions=versions,
            models={name: m | {"settings": _spelt(m["recipe"] or {})} for name, m in models.items()},
            dataset_settings=_spelt(report.dataset_settings),
        )
    return folder.path / REPORT_FILE


def _section(report: ReportContent, comparison: Comparison, folder: OutputFolder) -> dict[str, Any]:
    examples = Examples(comparison, report.dataset_settings.get("colours", {}))
    return {
        "comparison": comparison,
        "tables": report.tables(comparison),
        "box_plot": publish(plots.box_plot(comparison), folder, svg_file(f"dice_{comparison.key}")),
        "confusion": publish(plots.confusion_matrices(comparison), folder, svg_file(f"confusion_{comparison.key}")),
        "colours": {name: examples.colours[label] for label, name in enumerate(comparison.rules.class_names) if label},
        "ranked": [
            (each.title, [[(caption, data_url(picture)) for caption, picture in row] for row in each.rows])
            for each in examples.ranked()
        ],
        "named": [
            (each.title, publish(each.as_figure(), folder, _case_file(each.title)))
            for each in examples.named(report.named_cases)
        ],
    }


def _cleanup_table(cleanups: Mapping[str, Cleanup]) -> Table:
    unit = "µm²" if next(iter(cleanups.values())).unit == "um2" else "px"
    return Table(
        "The clean-up that each model ships with",
        "It was chosen on all finished folds, or is the default. Test sets, slides and exports use it.",
        ["Model", "Class", "Threshold", f"Least object ({unit})", f"Largest filled hole ({unit})"],
        [
            [model, name, f"{each.threshold:g}", f"{each.min_size:,.1f}", f"{each.max_hole:,.1f}"]
            for model, cleanup in cleanups.items()
            for name, each in cleanup.classes.items()
        ],
    )


def _spelt(settings: dict[str, Any]) -> str:
    given = {key: value for key, value in flattened(settings).items() if value is not None}
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items())


def _training_of(model: TrainedModel) -> dict[str, Any]:
    folds = model.folds
    return {
        "trainer": model.trainer,
        "plans": model.plans_name,
        "folds": [fold.number for fold in folds],
        "parameters": folds[0].parameters,
        "epochs": sum(len(fold.losses) for fold in folds) / len(folds),
        "seconds": sum(fold.seconds for fold in folds) / len(folds),
        "recipe": model.recipe,
        "versions": folds[0].record.get("versions", {}),
    }


def _write_csv_files(report: ReportContent, folder: OutputFolder) -> None:
    entries = [({"set": each.key, "model": entry.name}, entry) for each in report.comparisons for entry in each.entries]
    rows = [
        keys | {k: v for k, v in flattened(entry.summary).items() if not isinstance(v, list)} for keys, entry in entries
    ]
    with folder.writing("comparison.csv") as file:
        write_table(file, list(dict.fromkeys(itertools.chain(*rows))), rows)
    with folder.writing("cases.csv") as file:
        write_table(file, _CASE_COLUMNS, (row for each in report.comparisons for row in _case_rows(each)))
    rules = report.comparisons[0].rules
    has_patients = rules.group == "patient"
    if whole := list(whole_slide_rows(report.whole_slides, rules.class_names[1:], has_patients)):
        with folder.writing(_WHOLE_SLIDES_FILE) as file:
            write_table(file, list(whole[0]), whole)
    else:
        folder.remove(_WHOLE_SLIDES_FILE)
    if not has_patients:
        folder.remove("patients.csv")
    for unit in ("slide", "patient") if has_patients else ("slide",):
        pooled = [row for each in report.comparisons for row in _pooled_rows(each, unit)]
        with folder.writing(f"{unit}s.csv") as file:
            write_table(file, list(dict.fromkeys(itertools.chain(*pooled))), pooled)


def _pooled_rows(comparison: Comparison, unit: str) -> Iterator[dict[str, object]]:
    for entry in comparison.entries:
        for name, counts in counts_by(unit, entry.scores).items():
            place = {"set": comparison.key, "model": entry.name, unit: name}
            yield place | dice_cells(counts, comparison.rules.class_names[1:])


def _case_rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    for entry in comparison.entries:
        scores, fold_of = entry.scores, entry.predictions.fold_of or {}
        for label, name in enumerate(comparison.rules.class_names[1:], start=1):
            columns = (
                overlap.dice(scores.counts)[:, label],
                scores.hd95[:, label - 1],
                scores.surface_dice[:, label - 1],
                overlap.foreground_dice(scores.counts),
            )
            for case, counts, *values in zip(
                scores.references, scores.counts[:, label].tolist(), *columns, strict=True
            ):
                *figures, case_dice = ["absent" if number(each) is None else round(float(each), 6) for each in values]
                patient = case.patient if comparison.rules.group == "patient" else None
                cells = (comparison.key, entry.name, case.name, case.slide, patient, fold_of.get(case.name), name)
                yield dict(zip(_CASE_COLUMNS, (*cells, *counts, *figures, case.weight, case_dice), strict=True))
