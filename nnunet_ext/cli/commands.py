"""What each command does and prints. Each imports its work only when it runs, so that `--help` needs no torch."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from click import echo, secho
from rich.filesize import decimal

from dataset_conversion.options import AnyCohortsOptions
from nnunet_ext.classification.options import (
    ClassifyOptions,
    CompareClassifiersOptions,
    ScoreClassifierOptions,
    TrainClassifierOptions,
)
from nnunet_ext.comparison.options import EvaluateOptions, ReportOptions
from nnunet_ext.errors import refuse_all
from nnunet_ext.exporting.options import LICENCE, ExportOptions
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import Device
from nnunet_ext.options.values import OnePath
from nnunet_ext.segmentation.options import SegmentOptions
from nnunet_ext.storage.files import flattened
from nnunet_ext.training.options import DistillOptions, MeasureOptions, PlanOptions, RunOptions, TuneOptions
from nnunet_ext.viewer.options import ViewOptions

if TYPE_CHECKING:
    from dataset_conversion.pipeline.slide_cohort import Estimate
    from nnunet_ext.classification.scores import ScoredReport
    from nnunet_ext.comparison.report import Report
    from nnunet_ext.pages.tables import Table

_HEADLINE_SCORES = ("pooled_dice", "dice_by_slide.mean", "camelyon16.froc", "camelyon16.slide_auc")
_RECOMMENDED = {
    "pretrained": "Segmenting, with a GPU. `run` takes it by itself",
    "pretrained-cpu": "Segmenting, without a GPU. `run` takes it by itself",
    "stock": "Stock nnU-Net, as the baseline of a comparison; stock-cpu without a GPU",
    "danet-single": "Classifying images with one backbone; danet-single-cpu without a GPU",
}


class _DemoOptions(Options):
    folder: Annotated[OnePath, Option("Where to work.", "DIR", is_argument=True)] = Path("nnunet-ext-demo")
    device: Device = None


class _ListOptions(Options):
    all: Annotated[
        bool, Option("Show every trainer with its recipes: the papers' models, baselines and ablations.")
    ] = False


def demo(options: _DemoOptions) -> None:
    """Try everything out on small synthetic data. It converts, trains, reports and segments a slide."""
    from nnunet_ext.cli.demo import run_demo

    outcome = run_demo(options.folder, options.device, echo)
    echo(f"Dice on an unseen synthetic slide: {outcome.dice:.3f}")
    echo(f"Report: {outcome.report}")
    echo(f"Overlay: {outcome.overlay}")
    echo(f"To zoom into the slide: {_command('view', outcome.overlay.parents[1])}")


def convert(options: AnyCohortsOptions) -> None:
    """Turn a cohort into a dataset."""
    from dataset_conversion.convert import convert
    from dataset_conversion.pipeline.writer import Converted

    outcome = convert(options)
    cohort = outcome.cohort
    _print_warnings(cohort.warnings)
    for note in cohort.notes:
        echo(note)
    by_reason: dict[str, list[str]] = {}
    for name, reason in cohort.skipped:
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        echo(f"Skipped ({reason}): {', '.join(names)}", err=True)
    if not isinstance(outcome, Converted):
        _print_estimate(outcome)
        return
    counts = f"{len(cohort.in_split('train'))} training and {len(cohort.in_split('test'))} test cases"
    echo(f"Wrote {counts} to {outcome.folder}.")
    echo(f"Look at the labels before you train: {outcome.overview}")


def run(options: RunOptions) -> None:
    """Plan, train, predict the test set and report. What is finished is passed over."""
    from nnunet_ext.training.run import run

    outcome = run(options, echo)
    if outcome.report:
        _print_report(outcome.report)
    refuse_all("Not everything finished. Put this right and run again:", outcome.failures)


def report(options: ReportOptions) -> None:
    """Compare every model trained on a dataset."""
    from nnunet_ext.comparison.report import report

    _print_report(report(options, echo))


def segment(options: SegmentOptions) -> None:
    """Segment whole slides into masks, QuPath outlines and tables. For research, not for diagnosis."""
    from nnunet_ext.runtime.workers import exit_quickly
    from nnunet_ext.segmentation.segment import segment

    exit_quickly()
    segmented = segment(options, echo)
    for key, value in flattened(segmented.scores).items():
        if key in _HEADLINE_SCORES and value is not None:
            echo(f"{key}: {value:.3f}")
    if segmented.index.exists():
        echo(f"Index: {segmented.index}")
        echo(f"To look at the slides: {_command('view', options.output)}")
    refuse_all("These failed. Put them right and run again; finished slides are passed over:", segmented.failures)


def view(options: ViewOptions) -> None:
    """Zoom into segmented slides in a browser, on this machine only."""
    from nnunet_ext.viewer.view import view

    with suppress(KeyboardInterrupt), view(options) as viewer:
        echo(f"Open {viewer.url}\nAnyone on this machine who has that address can see the slides. Ctrl+C stops.")
        viewer.wait()


def train_classifier(options: TrainClassifierOptions) -> None:
    """Cross-validate DANet and write a model with its report. Run it again to resume."""
    from nnunet_ext.classification.training import train_classifier

    _print_classifier_report(train_classifier(options, echo), "held-out")


def classify(options: ClassifyOptions) -> None:
    """Give each image the class of most of its patches. For research, not for diagnosis."""
    from nnunet_ext.classification.prediction import classify

    classified = classify(options, echo)
    if classified.rows:
        echo(f"Wrote {len(classified.rows)} rows to {options.output}.")
    refuse_all("These were not classified:", classified.failures)


def score_classifier(options: ScoreClassifierOptions) -> None:
    """Score a classifier on labelled images that it has never seen."""
    from nnunet_ext.classification.external import score_classifier

    _print_classifier_report(score_classifier(options), "test")


def compare_classifiers(options: CompareClassifiersOptions) -> None:
    """Train several recipes on the same folds and compare them. Run it again to resume."""
    from nnunet_ext.classification.study import compare_classifiers

    study = compare_classifiers(options, echo)
    _print_warnings(study.warnings)
    for table in study.tables:
        _print_table(table)
    echo(f"Report: {study.page}")


def evaluate(options: EvaluateOptions) -> None:
    """Score a folder of masks against a folder of reference masks."""
    from nnunet_ext.comparison.evaluate import evaluate
    from nnunet_ext.pages.summary_tables import summary_tables

    evaluation = evaluate(options)
    _print_warnings(evaluation.warnings)
    for table in summary_tables({"": evaluation.figures}).in_order(of_one_model=True):
        secho(table.title, bold=True)
        for row in table.rows:
            for column, cell in zip(table.columns[1:], row[1:], strict=True):
                echo(f"  {column:26}{cell}")
            echo()


def export(options: ExportOptions) -> None:
    """Write a model to hand over. It is self-contained, as safetensors and ONNX, with no pickle in it."""
    from nnunet_ext.exporting.export import export
    from nnunet_ext.exporting.qupath_package import LIMITS

    exported = export(options)
    difference = exported.graph_difference
    echo(f"Wrote {exported.folder}. Its ONNX logits differ from torch's by at most {difference:.1e} of their range.")
    if exported.qupath:
        echo(f"For QuPath's bioimage.io extension: {exported.qupath / 'rdf.yaml'}")
        echo(LIMITS)
        if not options.licence:
            echo(f"It must state a licence, and states {LICENCE}. Choose your own with --licence before you share it.")


def distill(options: DistillOptions) -> None:
    """Make a small, fast model from a larger one. It learns that model's labels, and is exported."""
    from nnunet_ext.training.distillation.distill import distill

    distilled = distill(options, echo)
    for title, figures in (("Teacher", distilled.teacher), ("Student", distilled.student)):
        dice = "" if figures.dice is None else f"Dice {figures.dice:.3f} on {distilled.cases} held-out cases, "
        echo(f"{title}: {dice}{figures.speed:.2f} megapixels a second")
    _print_warnings(distilled.warnings)
    echo(f"Wrote {distilled.folder}.")


def plan(options: PlanOptions) -> None:
    """Write plans for nnU-Net's own commands. They follow a recipe, and the dataset is preprocessed where needed."""
    from nnunet_ext.runtime.devices import pick_device
    from nnunet_ext.training.plan import plan

    planned = plan(options, echo)
    which = f"-tr {planned.recipe.trainer} -p {planned.plans_name}"
    echo(f"Wrote the plans {planned.plans_name}. Train fold 0 with:")
    echo(f"  nnUNetv2_train {options.dataset} 2d 0 {which} -device {pick_device()}")


def tune(options: TuneOptions) -> None:
    """Search a recipe's learning rate and loss weights. The best become a recipe. Run it again to resume."""
    from nnunet_ext.training.tuning.tune import tune

    tuned = tune(options, echo)
    _print_warnings(tuned.warnings)
    echo(f"The recipe as it stood: {tuned.records[0]}\nThe best: {tuned.best}")
    echo("That Dice was chosen as the highest, so it is optimistic. For a fair one, train the new recipe:")
    echo(f"  {_command('run', '-d', options.dataset, '--recipe', tuned.recipe, '--folds', options.fold)}")


def measure(options: MeasureOptions) -> None:
    """Show the size and speed of networks. It gives their parameters, multiply-adds, latency and memory."""
    from nnunet_ext.training.measure import measure

    _print_table(measure(options).table)


def list_recipes(options: _ListOptions) -> None:
    """Show the recipes to choose from."""
    from nnunet_ext.recipes import loading

    sections = {"What to pick": _RECOMMENDED}
    if options.all:
        recipes = {name: loading.load_recipe(name) for name in loading.shipped_recipes()}
        for name in sorted(recipes, key=lambda name: recipes[name].trainer):
            sections.setdefault(recipes[name].trainer, {})[name] = recipes[name].description
        sections["nnunet-ext classify"] = {
            name: loading.load_classifier_recipe(name).description for name in loading.shipped_classifier_recipes()
        }
    for heading, descriptions in sections.items():
        secho(heading, bold=True)
        width = max(map(len, descriptions))
        for name, description in descriptions.items():
            echo(f"  {name:{width}}  {description}")
        echo()
    if not options.all:
        echo("`nnunet-ext list --all` adds HT-Net, the Dino models, nnWNet, DANet, the baselines and the ablations.")


def doctor(options: Options) -> None:
    """Check the installation."""
    from nnunet_ext.cli.doctor import print_findings

    print_findings()


def _command(*arguments: object) -> str:
    return shlex.join(["nnunet-ext", *map(str, arguments)])


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        echo(f"Warning: {warning}", err=True)


def _print_report(report: "Report") -> None:
    _print_warnings(report.warnings)
    echo(f"Report: {report.page}")


def _print_classifier_report(report: "ScoredReport", kind: str) -> None:
    _print_warnings(report.warnings)
    area = "absent" if report.auc is None else f"{report.auc:.3f}"
    echo(f"On {report.summary['images']['count']} {kind} images: accuracy {report.accuracy:.3f}, AUC {area}")
    echo(f"Report: {report.page}")


def _print_estimate(estimate: "Estimate") -> None:
    cohort = estimate.cohort
    for record in cohort.slides.values():
        echo(record.caption)
    grid = sum(case.role == "grid" for case in cohort.cases)
    echo(f"Would write {len(cohort.cases)} tiles: {grid} on the grid and {len(cohort.cases) - grid} sampled.")
    raw, preprocessed = decimal(int(estimate.raw_bytes)), decimal(int(estimate.preprocessed_bytes))
    echo(f"Disk: about {raw} raw and {preprocessed} preprocessed.")


def _print_table(table: "Table") -> None:
    rows = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    secho(table.title, bold=True)
    for row in rows:
        echo("  ".join(["", *map(str.ljust, row, widths)]).rstrip())
    echo(f"{table.note}\n")
