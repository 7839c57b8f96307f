"""`nnunet-ext classify test`: scores a classifier on labelled images that it has never seen."""

from collections.abc import Sequence
from dataclasses import replace

from pandas import DataFrame

from nnunet_ext.classification.options import ScoreClassifierOptions
from nnunet_ext.classification.prediction import Classifier
from nnunet_ext.classification.scores import CHART_FILES, Scored, ScoredReport, page_values, summarise
from nnunet_ext.classification.sources import Collection, read_collection, resolutions_of
from nnunet_ext.errors import UserError, some_of
from nnunet_ext.evaluation.bootstrap import about_intervals
from nnunet_ext.models.seen import SEEN_FILE, Seen
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.runtime.progress import track
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.names import class_key

_FILES = (*CHART_FILES, "test.html", "test.json", "test.csv")


class ExternalReport(ScoredReport):
    """A classifier's scores on a test set."""

    @property
    def images(self) -> DataFrame:
        """A row for each scored image."""
        return DataFrame([each.row(self.summary["classes"]) for each in self.scored])


def as_test_set(collection: Collection, classes: Sequence[str], seen: Seen, distinct_patients: bool) -> Collection:
    """The images that can test a classifier, in the spelling of its `classes`, without those that it has `seen`."""
    spelt = {class_key(name): name for name in classes}
    if unknown := [name for name in collection.classes if class_key(name) not in spelt]:
        raise UserError(
            f"The test set has the classes {some_of(unknown)}, and the classifier knows {some_of(classes)}. "
            "Rename those classes, or leave their images out."
        )
    unseen, leaking = [], []
    for image in collection.images:
        if seen.includes(image.patient or "", "", [image.digest], by_name=not distinct_patients):
            leaking.append(image.name)
        else:
            unseen.append(replace(image, label=spelt[class_key(image.label)]))
    advice = "If the patients' names agree only by chance, give --distinct-patients."
    if not unseen:
        raise UserError(f"Every test image is a training image, or of a training patient. {advice}")
    warnings = list(collection.warnings)
    if leaking:
        warnings.append(
            f"{len(leaking)} test images are not scored, since they or their patients were trained on "
            f"({some_of(leaking, 3)}). {advice}"
        )
    if not distinct_patients and not (collection.has_patients and seen.patients):
        warnings.append("Patients are not named in both sets, so a training patient in the test set goes unnoticed.")
    if missing := [name for name in classes if all(image.label != name for image in unseen)]:
        warnings.append(f"The test set has no image of {some_of(missing)}, so means over the classes are absent.")
    return replace(collection, images=unseen, warnings=warnings)


def score_classifier(options: ScoreClassifierOptions) -> ExternalReport:
    """Scores `model` on the labelled images of `source`, and writes a report to the folder `output`.

    Images whose file or patient the classifier was trained on are left out, and named in the warnings.
    """
    return score_test_set(read_collection(options.source, options.groups, options.patient_pattern), options)


def score_test_set(collection: Collection, options: ScoreClassifierOptions) -> ExternalReport:
    """As `score_classifier`, for images that have been read from their source."""
    model, output = options.model, options.output
    if output.resolve() == model.resolve():
        raise UserError(f"{output} holds the classifier's own report. Choose another folder with -o.")
    folder = ReportFolder(output, _FILES)
    classifier = Classifier(model, options.device)
    classes, warnings = classifier.card.classes, []
    if (model / SEEN_FILE).is_file():
        seen = Seen.read(model / SEEN_FILE)
    else:
        seen = Seen()
        warnings.append(
            f"The classifier has no {SEEN_FILE}, so training images in the test set go unnoticed. Running its "
            "`classify train` command again writes that file, and trains nothing."
        )
    collection = as_test_set(collection, classes, seen, options.distinct_patients)
    resolutions, notes = resolutions_of(collection, options.mpp, Resolution(*classifier.card.mpp))
    scored = []
    for image in track(collection.images, "Scoring"):
        with Slide(image.path) as slide:
            scored.append(Scored(image, classes.index(image.label), classifier.classify(slide, resolutions[image])))
    summary = summarise(scored, classes)
    warnings += [*collection.warnings, *notes, *about_intervals("Test set", summary["groups"], summary["split_by"])]
    summary |= {"folds": classifier.card.folds, "warnings": warnings}
    folder.write_csv("test.csv", [each.row(classes) for each in scored])
    folder.write_json("test.json", summary)
    values = page_values(scored, summary, folder) | {
        "title": f"Test: {', '.join(classes)}",
        "credit": collection.credit,
    }
    return ExternalReport(folder.write_page("test.html", "classifier_test.html", **values), summary, scored)
