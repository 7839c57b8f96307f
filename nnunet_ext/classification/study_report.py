"""One report on several classifier recipes: means over repeats, paired intervals and the paper's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pandas import DataFrame

from nnunet_ext.classification.metrics import BY_CLASS, RESAMPLED
from nnunet_ext.classification.scores import HEADINGS, ScoredReport, of_images
from nnunet_ext.evaluation.bootstrap import estimates
from nnunet_ext.evaluation.overlap import Floats
from nnunet_ext.evaluation.summary import Summary, spread
from nnunet_ext.pages.published import Ours, PublishedTable, changed_keys
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.pages.tables import Table, with_deviation, with_interval, write_markdown_and_latex
from nnunet_ext.recipes.loading import load_classifier_recipe
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.storage.tables import read_frame

STUDY_FILES = ("study.html", "study.json", "study.csv", "tables.md", "tables.tex")
_FIGURES = ("accuracy", *BY_CLASS)
_TITLES = {"held_out": "Held-out images", "test": "Test set"}


@dataclass(frozen=True)
class Contestant:
    """A recipe, with a report for each of its repeats."""

    name: str
    recipe: ClassifierRecipe
    held_out: list[ScoredReport] = field(default_factory=list)
    tested: list[ScoredReport] = field(default_factory=list)


@dataclass(frozen=True)
class StudyReport:
    """A written comparison of classifier recipes. `summary` is the whole of `study.json`."""

    page: Path
    summary: Summary
    tables: list[Table] = field(repr=False)

    @property
    def warnings(self) -> list[str]:
        return list(self.summary["warnings"])

    @property
    def repeats(self) -> DataFrame:
        """A row for each set, recipe and repeat."""
        return read_frame(self.page.with_name("study.csv"), numbers="(?!(set|recipe)$).*")


def write_study(
    folder: ReportFolder, contestants: Sequence[Contestant], published: PublishedTable | None, credit: str
) -> StudyReport:
    """Writes the comparison of the `contestants` with the first of them and, if given, with a published table."""
    sets = {"held_out": {each.name: each.held_out for each in contestants}}
    if contestants[0].tested:
        sets["test"] = {each.name: each.tested for each in contestants}
    figures = {key: _summaries(reports) for key, reports in sets.items()}
    rows = [
        {"set": key, "recipe": name, "repeat": repeat}
        | {figure: report.summary["images"][figure] for figure in ("count", *_FIGURES)}
        for key, reports in sets.items()
        for name, repeats in reports.items()
        for repeat, report in enumerate(repeats)
    ]
    every_report = [report for contestant in contestants for report in (*contestant.held_out, *contestant.tested)]
    warnings = list(dict.fromkeys(warning for report in every_report for warning in report.warnings))
    tables = [_beside_the_paper(published, contestants, figures["held_out"])] if published else []
    for key, summaries in figures.items():
        tables += _tables(_TITLES[key], summaries, sets[key][contestants[0].name][0].summary["split_by"])
    summary = {"format_version": 1, "baseline": contestants[0].name, "warnings": warnings, "sets": figures}
    folder.write_csv("study.csv", rows)
    folder.write_json("study.json", summary)
    write_markdown_and_latex(folder, tables, warnings)
    links = {each.name: [one.page.relative_to(folder.path).as_posix() for one in each.held_out] for each in contestants}
    title = f"Classifiers of {', '.join(contestants[0].held_out[0].summary['classes'])}"
    page = folder.write_page(
        "study.html", "classifier_study.html", title=title, credit=credit, warnings=warnings, tables=tables, links=links
    )
    return StudyReport(page, summary, tables)


def _summaries(reports: Mapping[str, Sequence[ScoredReport]]) -> dict[str, Summary]:
    summaries: dict[str, Summary] = {}
    baseline = next(iter(reports.values()))
    for name, repeats in reports.items():
        values = np.array([[each.summary["images"][key] for key in _FIGURES] for each in repeats], float)
        summaries[name] = {key: spread(values[:, [column]]) for column, key in enumerate(_FIGURES)}
        summaries[name] |= {"repeats": len(repeats), "intervals": _resampled(repeats)}
        if repeats is not baseline:
            summaries[name]["difference"] = _resampled(repeats, baseline)
    return summaries


def _resampled(repeats: Sequence[ScoredReport], baseline: Sequence[ScoredReport] = ()) -> Summary:
    """The mean over the repeats, minus the baseline's. Each draw of patients serves all of them."""
    runs = [each.scored for each in repeats]
    for repeat, other in enumerate(baseline):
        # One of the two may have finished further folds in an earlier call.
        shared = {each.image for each in runs[repeat]} & {each.image for each in other.scored}
        runs[repeat] = [each for each in runs[repeat] if each.image in shared]
        runs.append([each for each in other.scored if each.image in shared])
    groups = np.unique([each.image.group for run in runs for each in run])
    columns = [np.searchsorted(groups, [each.image.group for each in run]) for run in runs]
    decisions = list(map(of_images, runs))

    def statistics(draws: Floats) -> Floats:
        by_run = np.array([each.resampled(draws[:, own]) for each, own in zip(decisions, columns, strict=True)])
        mean = by_run[: len(repeats)].mean(0)
        return np.asarray(mean - by_run[len(repeats) :].mean(0) if baseline else mean)

    return estimates(RESAMPLED, len(groups), statistics)


def _tables(title: str, summaries: Mapping[str, Summary], group: str) -> list[Table]:
    def intervals(figures: Summary | None, style: str) -> list[str]:
        return [with_interval(figures[key], style) if figures else "" for key in RESAMPLED]

    return [
        Table(
            f"{title}: mean ± deviation over repeats",
            "Each repeat has another seed, and so other folds. Sensitivity, specificity, F-score and AUC are means "
            "over the classes.",
            ["Recipe", "Repeats", "Accuracy", *HEADINGS],
            [
                [name, str(each["repeats"]), *(with_deviation(each[key]) for key in _FIGURES)]
                for name, each in summaries.items()
            ],
        ),
        Table(
            f"{title}: paired differences against {next(iter(summaries))}",
            f"In brackets, 95% intervals of the mean over the repeats, from a bootstrap over {group}s. "
            "A difference whose interval holds 0 is not clear.",
            ["Recipe", "Accuracy", "AUC", "Difference in accuracy", "Difference in AUC"],
            [
                [name, *intervals(each["intervals"], ".3f"), *intervals(each.get("difference"), "+.3f")]
                for name, each in summaries.items()
            ],
        ),
    ]


def _beside_the_paper(
    published: PublishedTable, contestants: Sequence[Contestant], summaries: Mapping[str, Summary]
) -> Table:
    ours = [
        Ours(each.name, each.name, summaries[each.name], changed_keys(load_classifier_recipe(each.name), each.recipe))
        for each in contestants
        if each.name in published.recipes
    ]
    return published.beside(ours, "Ours are of the held-out images that you gave, as mean ± deviation over repeats.")
