"""Gives a model's scores in sentences, each with its interval."""

from collections.abc import Iterator

from nnunet_ext.evaluation.bootstrap import MIN_GROUPS, RESAMPLES
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.methods.references import HOVER_NET, MONUSEG
from nnunet_ext.methods.wording import counted, listed, paragraph
from nnunet_ext.pages.tables import with_interval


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
    by_case, pooled = (with_interval(intervals[key]) for key in ("per_case_dice", "pooled_dice"))
    overall = f"{opening}, on {scored}, the mean Dice by {unit} was {by_case}, and the pooled Dice was {pooled}."
    sentences = [overall, *_about_classes(summary), *_about_objects(summary)]
    return paragraph([*sentences, about_resampling(summary["patients"], group)])


def _about_classes(summary: Summary) -> Iterator[str]:
    classes = summary["intervals"]["classes"]
    if len(classes) > 1:
        dice = [f"{with_interval(figures['dice'])} for {name}" for name, figures in classes.items()]
        yield f"Those are means over the classes, without background. By class, the pooled Dice was {listed(dice)}."


def _about_objects(summary: Summary) -> Iterator[str]:
    if not (found := summary.get("detection")):
        return
    f1, aji, quality = (with_interval(found[key]) for key in ("f1", "aji", "panoptic_quality"))
    yield (
        f"For {counted(found['reference_objects'], 'annotated object')}, the detection F1 was {f1}, the aggregated "
        f"Jaccard index {MONUSEG} was {aji}, the panoptic quality {HOVER_NET} was {quality}, and the count was off by "
        f"{with_interval(found['count_error'], '+.1%')}."
    )
    if types := found.get("types"):
        scores = [f"{with_interval(figures['f_score'])} for {name}" for name, figures in types.items()]
        yield f"The types' F-scores were {listed(scores)}."
