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


def about_cases_without_dice(cases: int, dice: Summary, unit: str) -> str:
    """A sentence on those of the `cases` that are not in the mean `dice`, if there are any."""
    if not (empty := cases - dice["n"]):
        return ""
    return f"The mean leaves out {counted(empty, unit)} in which no scored class was annotated or predicted."


def about_scores(opening: str, summary: Summary, unit: str) -> str:
    """A paragraph on one model's `summary`. `opening` names the set, and `unit` is what one of its cases is called."""
    intervals, group = summary["intervals"], summary["grouped_by"]
    scored = counted(summary["cases"], unit)
    if group != "image":
        scored += f" of {counted(summary['patients'], group)}"
    by_case, pooled = (with_interval(intervals[key]) for key in ("per_case_dice", "pooled_dice"))
    overall = f"{opening}, on {scored}, the mean Dice by {unit} was {by_case}, and the pooled Dice was {pooled}."
    classes = intervals["classes"] if len(intervals["classes"]) > 1 else {}
    with_dice = {name: figures for name, figures in classes.items() if figures["dice"]["value"] is not None}
    sentences = [overall]
    if with_dice:
        dice = listed(f"{with_interval(figures['dice'])} for {name}" for name, figures in with_dice.items())
        sentences.append(f"Those are means over the classes, without background. By class, the pooled Dice was {dice}.")
    if others := [name for name in classes if name not in with_dice]:
        sentences.append(f"There was no Dice for {listed(others, 'or')}.")
    sentences.append(about_cases_without_dice(summary["cases"], summary["per_case"]["dice"], unit))
    sentences += [*_about_objects(summary), about_resampling(summary["patients"], group)]
    if any(figures["groups"] < MIN_GROUPS <= summary["patients"] for figures in with_dice.values()):
        sentences.append(f"A class that is in fewer than {MIN_GROUPS} of them has no interval.")
    return paragraph(sentences)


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
