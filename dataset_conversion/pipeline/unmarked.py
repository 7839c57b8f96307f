"""What a cohort's tissue outside all outlines is taught as, and the cohorts for which that cannot be right."""

from collections.abc import Collection

from dataset_conversion.pipeline.cohort import Cohort
from nnunet_ext.datasets.slide_records import SlideRecord
from nnunet_ext.errors import UserError, some_of
from nnunet_ext.pages.tables import figure


def refuse_if_ambiguous(records: Collection[SlideRecord]) -> None:
    """Refuses outlines of several classes that leave most tissue unmarked.

    Negative slides and regions of interest say for themselves what is background.
    """
    undeclared = [record.tissue for record in records if record.tissue.unmarked]
    unmarked = sum(use.unmarked for use in undeclared)
    total = sum(use.total for use in undeclared)
    if 2 * unmarked > total:
        raise UserError(
            f"The outlines of several classes leave {unmarked / total:.0%} of the tissue unmarked, and it is unclear "
            "what that is. Give --unlabelled ignore if you marked only examples, or --unlabelled background if "
            "none of the classes lies there."
        )


def refuse_if_nothing_to_tell_apart(cohort: Cohort) -> None:
    """Refuses a cohort that teaches only one kind of tissue.

    Glass does not count: a model that has seen one class and glass takes all tissue for that class.
    """
    training = cohort.in_split("train")
    found = list(cohort.classes_in(training))
    slides = {case.slide for case in training}
    has_background = any(name not in cohort.slides or cohort.slides[name].tissue.background for name in slides)
    if training and len(found) + has_background < 2:
        raise UserError(
            f"The only tissue that would be taught is {some_of(found) or 'background'}, so a model has nothing to tell "
            "it from. Mark a second class, or some tissue that is none of them, as with --label Other=0."
        )


def describe_tissue(records: Collection[SlideRecord]) -> list[str]:
    """A note on how much tissue is taught as background and how much is ignored, if there is any."""
    uses = [record.tissue for record in records]
    total = sum(use.total for use in uses)
    if not total:
        return []
    background = sum(use.background for use in uses) / total
    ignored = sum(use.ignored for use in uses) / total
    area, taught, left_out = figure(total, ",.1f"), figure(background, ".0%"), figure(ignored, ".0%")
    note = f"Of {area} mm2 of tissue, {taught} is taught as background and {left_out} is ignored."
    if any(use.unmarked for use in uses):
        note += " If the outlines are only examples, convert again with --unlabelled ignore."
    return [note]
