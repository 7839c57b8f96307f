"""`methods.md` in a folder of results: the Methods text of what was done to its slides. It names none of them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.methods.document import HOW_TO_USE, Document
from nnunet_ext.methods.prediction import about_cleanup, about_windows
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.methods.scores import about_cases_without_dice, about_resampling
from nnunet_ext.methods.training import about_versions
from nnunet_ext.methods.wording import counted, listed, micrometres, micrometres_range, named, paragraph
from nnunet_ext.pages.tables import with_interval
from nnunet_ext.runtime.versions import versions_of
from nnunet_ext.segmentation.cohort_tables import CohortTables
from nnunet_ext.segmentation.equivalent_command import differences_between_runs, equivalent_command
from nnunet_ext.segmentation.summary import SlideSummary
from nnunet_ext.segmentation.tasks import Method
from nnunet_ext.segmentation.tumour_bed import BED_RADIUS

_FORMATS = {"geojson": "GeoJSON", "xml": "XML", "imagej": "ImageJ's regions", "labels": "label images"}
_LEFT_OUT = {
    "training slide": "the model was trained on them",
    "training patient": "the model was trained on their patients",
    "drafted": "all their labels began as a model's",
}


def methods_text(cohort: CohortTables, method: Method, model: Provenance | None, scores: Summary) -> str:
    """The file's content. Without a `model`, the objects came from another tool's outlines."""
    document, summaries = Document("Methods"), list(cohort.summaries.values())
    document.paragraphs([HOW_TO_USE])
    if model:
        document.section("The model", model.paragraphs)
        finding = [*_about_prediction(summaries, method), *about_cleanup(method.cleanup, method.card.has_borders)]
    else:
        finding = list(_about_outlines(cohort))
    slides = [*_about_slides(cohort), *_about_tissue(summaries, method)]
    document.section("The slides", [paragraph(slides), paragraph(finding)])
    document.section("Measurements", [paragraph(_about_measurements(cohort)), paragraph(_about_compartments(cohort))])
    document.section("Agreement with annotations", [paragraph(_about_agreement(cohort, scores))])
    document.section("Software and command", [paragraph(_about_command(cohort))])
    document.commands([equivalent_command(cohort.record, method)])
    return document.finished()


def _about_command(cohort: CohortTables) -> Iterator[str]:
    yield f"The tables were made with {about_versions(versions_of())}."
    differences = differences_between_runs(cohort.record)
    differences += ["releases" for summary in cohort.summaries.values() if summary.made_by]
    filled_in = "once the words in capitals are your paths, and any resolution that you stated is added"
    if differences:
        yield f"The runs that made this folder differed in their {listed(differences)}, so no one command repeats them."
        yield f"This one has the latest options, {filled_in}."
    else:
        yield f"This command gives the same results in one run, {filled_in}."


def _some(count: int, total: int) -> str:
    if count < total:
        return f"{count:,} of the {total:,} slides"
    return "the slide" if total == 1 else "every slide"


def _about_slides(cohort: CohortTables) -> Iterator[str]:
    summaries, entries = list(cohort.summaries.values()), cohort.record.slides
    patients = {patient for entry in entries if entry.name in cohort.summaries for patient in entry.patients}
    whose = f" of {counted(len(patients), 'patient')}" if patients else ""
    scanned = micrometres_range([summary.slide.mpp for summary in summaries])
    yield f"The analysis covered {counted(len(summaries), 'slide')}{whose}, scanned at {scanned}."
    if lacking := len(entries) - len(summaries):
        yield f"It lacks {counted(lacking, 'further slide')}, for which there is no result."
    if regions := sum(len(summary.regions) for summary in summaries):
        yield f"Only the tissue within {counted(regions, 'drawn region')} was measured."
    outcomes = Counter(summary.colour_profile.outcome for summary in summaries if summary.colour_profile)
    if converted := outcomes["converted"]:
        yield f"On {_some(converted, len(summaries))}, colours were converted to the training images' colour profile."
    if flagged := [summary for summary in summaries if summary.flags]:
        flags = listed(sorted(flag for summary in flagged for flag in summary.flags))
        yield f"Automatic checks flagged {_some(len(flagged), len(summaries))} ({flags}), and excluded none."


def _about_tissue(summaries: Sequence[SlideSummary], method: Method) -> Iterator[str]:
    facts = [summary.tissue for summary in summaries if summary.tissue]
    sources = Counter(tissue.source for tissue in facts)
    if sources["found"]:
        yield f"On {_some(sources['found'], len(summaries))}, tissue was told from glass automatically, by its colour."
    if sources["drawn"]:
        yield f"On {_some(sources['drawn'], len(summaries))}, the tissue's outline was drawn."
    if facts:
        ink = "Ink was not left out" if facts[0].keep_ink else "Pen ink and the edges of coverslips were left out"
        yield f"{ink}." if len(facts) == len(summaries) else f"{ink} on {_some(len(facts), len(summaries))}."
    if method.as_nnunet:
        yield "On plain images, the glass was left to the model."
    for release, count in sorted(Counter(summary.made_by for summary in summaries if summary.made_by).items()):
        yield f"Release {release} of nnunet-ext segmented {_some(count, len(summaries))}, by its own rules for tissue."
    if uncleaned := sum(bool(summary.made_by and not summary.settings.cleanup) for summary in summaries):
        yield f"The thresholds and sizes below were not applied to {_some(uncleaned, len(summaries))}."


def _about_prediction(summaries: Sequence[SlideSummary], method: Method) -> Iterator[str]:
    card = method.card
    folds = "" if card.folds == ["all"] else f", with {named('fold', card.folds)} of the model"
    averaged = ", whose logits were averaged" if len(card.folds) > 1 else ""
    yield f"Slides were segmented at {micrometres(method.mpp)}{folds}{averaged}."
    yield about_windows(card.patch_size, method.overlap, method.mirror and bool(card.mirror_axes))
    timings = [summary.timings for summary in summaries]
    machines = sorted({(each.hardware or each.device.upper(), each.engine) for each in timings})
    yield f"It ran on {listed(f'a {name} with {engine}' if engine else f'a {name}' for name, engine in machines)}."
    if software := sorted({about_versions(each.versions) for each in timings if each.versions}):
        yield f"Prediction used {listed(software, 'and also')}."


def _about_outlines(cohort: CohortTables) -> Iterator[str]:
    contents = [summary.outlines for summary in cohort.summaries.values() if summary.outlines]
    formats = listed(sorted(_FORMATS[each.format] for each in contents))
    yield (
        f"No model was run. The outlines of {listed(cohort.card.class_names)} came from another tool or a person, "
        f"and were read from {formats}."
    )
    parts = {entry.outlines.cells for entry in cohort.record.slides if entry.outlines}
    if parts == {"nuclei"}:
        yield "Cells were measured by their nuclei."


def _about_measurements(cohort: CohortTables) -> Iterator[str]:
    meaning, summaries = cohort.interpretation, list(cohort.summaries.values())
    if cohort.card.architecture:
        yield "An object was a connected part of one class in the mask."
    yield "A class's share was its area over that of the tissue, and its density was its objects over that same area."
    if any(summary.regions for summary in summaries):
        yield "An object counted in the regions that held its centre."
    if meaning.has_ratios:
        yield (
            f"The ratios of tumour and stroma took {listed(meaning.tumour)} as tumour and {listed(meaning.stroma)} as "
            "stroma, in all tissue and in the tumour bed."
        )
        beds = Counter(summary.tumour_bed.source for summary in summaries if summary.tumour_bed)
        if beds["drawn"]:
            yield f"On {_some(beds['drawn'], len(summaries))}, the bed was drawn."
        if beds["derived"]:
            yield (
                f"On {_some(beds['derived'], len(summaries))}, the bed was derived by joining nests of tumour up to "
                f"{2 * BED_RADIUS / 1000:g} mm apart, with whatever they enclosed."
            )
    if meaning.lymph_nodes:
        yield (
            "A node's category followed from the long axis of its largest tumour object: macrometastasis above 2 mm, "
            "micrometastasis above 0.2 mm, and else isolated tumour cells. Nearby deposits were not joined."
        )
    if any(entry.patients for entry in cohort.record.slides):
        parts = "slides or cores" if any(entry.cores for entry in cohort.record.slides) else "slides"
        yield f"Areas and counts were summed over each patient's {parts} before any ratio was taken."


def _about_compartments(cohort: CohortTables) -> Iterator[str]:
    if (compartments := cohort.record.compartments) is None:
        return
    yield (
        f"Each object was assigned by its centre to {listed([*compartments.classes, 'other tissue'], 'or')}. These "
        "compartments came from a separate analysis of the same slides, whose folder has its own Methods text. "
        "A density was the number of objects over the compartment's area within the measured tissue."
    )
    if compartments.tumour:
        yield f"The invasive margin reached {compartments.margin_um:g} µm to either side of the tumour bed's edge."


def _about_agreement(cohort: CohortTables, scores: Summary) -> Iterator[str]:
    left_out = Counter(each.left_out for each in cohort.scores.values() if each.left_out)
    if scores:
        intervals = scores["intervals"]
        by_slide, pooled = (with_interval(intervals[key]) for key in ("dice_by_slide", "pooled_dice"))
        yield (
            f"Against the annotations of {counted(scores['slides'], 'slide')}, the mean Dice by slide was {by_slide}, "
            f"and the pooled Dice was {pooled}."
        )
        yield about_cases_without_dice(scores["slides"], scores["dice_by_slide"], "slide")
        yield about_resampling(intervals["groups"], intervals["grouped_by"])
        unit = "patient" if "patient" in scores["agreement"] else "slide"
        correlations = [
            f"{with_interval(figures['icc'], '.2f')} for {name}"
            for name, figures in scores["agreement"][unit].items()
            if figures["icc"]["value"] is not None
        ]
        if correlations:
            areas = "mean areas on a slide" if unit == "patient" else "areas"
            yield f"By {unit}, the intraclass correlation of the {areas}, ICC(A,1), was {listed(correlations)}."
        if (challenge := scores.get("camelyon16")) and None not in (challenge["froc"], challenge["slide_auc"]):
            yield (
                f"By the rules of Camelyon16, the FROC score was {challenge['froc']:.3f} and the slides' AUC was "
                f"{challenge['slide_auc']:.3f}."
            )
        if unscored := sorted({name for each in cohort.scores.values() for name in each.unscored}):
            yield f"No annotation held {listed(unscored, 'or')}, so that was not scored."
        if any(not each.objects for each in cohort.scores.values() if not each.left_out):
            yield "On partly marked slides, only what was marked was scored."
        if not cohort.is_training_known:
            yield "The model records too little to tell whether it was trained on any of these slides."
    elif cohort.scores:
        yield "There are no pooled scores."
    for reason, count in sorted(left_out.items()):
        yield f"The scores leave out {counted(count, 'slide')}, since {_LEFT_OUT[reason]}."
