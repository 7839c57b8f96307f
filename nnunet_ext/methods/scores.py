"""Gives a model's scores in sentences, each with its interval."""

from collections.abc import Iterator

from nnunet_ext.evaluation.bootstrap import MIN_GROUPS, RESAMPLES
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.methods.references import GLAS, HOVER_NET, MONUSEG
from nnunet_ext.methods.wording import counted, listed, named, paragraph
from nnunet_ext.pages.tables import figure


def estimate(found: Summary, style: str = ".3f") -> str:
    """A figure with its interval, if it has one, such as "0.908 (0.889 to 0.928)"."""
    bounds = "" if found["low"] is None else f" ({figure(found['low'], style)} to {figure(found['high'], style)})"
    return figure(found["value"], style) + bounds


def about_resampling(groups: int, group: str) -> str:
    """A sentence on the intervals. `group` says whether patients, slides or images were drawn."""
    if groups < MIN_GROUPS:
        return f"With {counted(groups, group)}, these scores have no interval."
    return f"Brackets are 95% percentile intervals, from {RESAMPLES:,} bootstrap samples of the {groups:,} {group}s."


def about_scores(opening: str, summary: Summary, unit: str) -> str:
    """A paragraph on one model's `summary`. `opening` names the set, and `unit` is what one of its cases is called."""
    intervals, group = summary["intervals"], summary["grouped_by"]
    scored = counted(summary["cases"], unit)
    if group != "image":
        scored += f" of {counted(summary['patients'], group)}"
    overall = (
        f"{opening}, on {scored}, the mean Dice by {unit} was {estimate(intervals['per_case_dice'])}, and the pooled "
        f"Dice was {estimate(intervals['pooled_dice'])}."
    )
    sentences = [overall, *_about_classes(summary), *_about_objects(summary)]
    return paragraph([*sentences, about_resampling(summary["patients"], group)])


def about_cross_validation(summary: Summary, unit: str) -> str:
    """`about_scores` for the folds' held-out cases."""
    folds = summary["folds"]
    opening = f"In cross-validation over {named('fold', folds)}" if len(folds) > 1 else f"In held-out fold {folds[0]}"
    return about_scores(opening, summary, unit)


def _about_classes(summary: Summary) -> Iterator[str]:
    classes = list(summary["classes"].items())[1:]
    if len(classes) > 1:
        dice = [f"{estimate(figures['intervals']['dice'])} for {name}" for name, figures in classes]
        yield f"Those are means over the classes, without background. The pooled Dice was {listed(dice)}."


def _about_objects(summary: Summary) -> Iterator[str]:
    if not (found := summary.get("detection")):
        return
    yield (
        f"For {counted(found['reference_objects'], 'annotated object')}, the detection F1 was {estimate(found['f1'])}, "
        f"the aggregated Jaccard index {MONUSEG} was {estimate(found['aji'])}, the panoptic quality {HOVER_NET} was "
        f"{estimate(found['panoptic_quality'])}, and the count was off by {estimate(found['count_error'], '+.1%')}."
    )
    if types := found.get("types"):
        scores = [f"{estimate(figures['f_score'])} for {name}" for name, figures in types.items()]
        yield f"The types' F-scores were {listed(scores)}."
