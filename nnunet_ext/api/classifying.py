"""`nnunet_ext.train_classifier`, `classify`, `score_classifier` and `compare_classifiers`."""

from collections.abc import Mapping

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Folds, Mpp, Pairs, PathLike, Paths, Texts
from nnunet_ext.classification import external, prediction, study, training
from nnunet_ext.classification.report import ClassifierReport
from nnunet_ext.classification.sources import names_patients, read_collection
from nnunet_ext.classification.study_report import StudyReport
from nnunet_ext.errors import UserError
from nnunet_ext.pages.published import published_table
from nnunet_ext.recipes.loading import load_classifier_recipe
from nnunet_ext.runtime.progress import Announce, silently


def train_classifier(
    source: PathLike,
    nuclei: PathLike | None,
    output: PathLike,
    *,
    recipe: PathLike = "danet",
    settings: Pairs = None,
    mpp: Mpp | None = None,
    folds: Folds = None,
    groups: PathLike | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    device: str | None = None,
    announce: Announce = silently,
) -> ClassifierReport:
    """Cross-validates DANet on the labelled images of `source`, and writes the model and its report to `output`.

    `nuclei` is a segmentation model of nuclei, or None for a recipe that sees only the whole image. `mpp` replaces
    the resolution that the images record.
    """
    chosen = load_classifier_recipe(str(recipe), arguments.as_settings(settings))
    return training.train(
        read_collection(arguments.as_path(source), arguments.as_groups(groups), patient_pattern),
        arguments.as_optional_path(nuclei),
        arguments.as_path(output),
        chosen,
        mpp=arguments.as_optional_resolution(mpp, "--mpp"),
        folds=arguments.as_fold_numbers(folds),
        device=device,
        announce=announce,
    )


def classify(
    images: Paths,
    model: PathLike,
    output: PathLike | None = None,
    *,
    mpp: Mpp | None = None,
    device: str | None = None,
    announce: Announce = silently,
) -> prediction.Classified:
    """Gives each image the class of most of its patches, and writes the table to the file `output`, if given.

    Without `mpp`, an image has the resolution that it records, or else the training images'.
    """
    return prediction.predict(
        arguments.as_paths(images),
        arguments.as_path(model),
        arguments.as_optional_path(output),
        mpp=arguments.as_optional_resolution(mpp, "--mpp"),
        device=device,
        announce=announce,
    )


def score_classifier(
    source: PathLike,
    model: PathLike,
    output: PathLike,
    *,
    mpp: Mpp | None = None,
    groups: PathLike | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    distinct_patients: bool = False,
    device: str | None = None,
) -> external.ExternalReport:
    """Scores `model` on the labelled images of `source`, and writes a report to the folder `output`.

    Images whose file or patient the classifier was trained on are left out, and named in the warnings.
    """
    return external.score_test_set(
        read_collection(arguments.as_path(source), arguments.as_groups(groups), patient_pattern),
        arguments.as_path(model),
        arguments.as_path(output),
        mpp=arguments.as_optional_resolution(mpp, "--mpp"),
        distinct_patients=distinct_patients,
        device=device,
    )


def compare_classifiers(
    source: PathLike,
    output: PathLike,
    recipes: PathLike | Texts = None,
    *,
    table: int | None = None,
    nuclei: PathLike | None = None,
    repeats: int = 1,
    settings: Pairs = None,
    mpp: Mpp | None = None,
    folds: Folds = None,
    groups: PathLike | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    test: PathLike | None = None,
    test_mpp: Mpp | None = None,
    distinct_patients: bool = False,
    device: str | None = None,
    announce: Announce = silently,
) -> StudyReport:
    """Trains each recipe `repeats` times on the same folds, and compares them with the first in one report.

    `table` adds the recipes and the published figures of that table of the DANet paper. `test` is a second labelled
    source, on which every classifier is scored. `groups` and `patient_pattern` serve each source that names no
    patients itself.
    """
    if test is None and (test_mpp is not None or distinct_patients):
        raise UserError("--test-mpp and --distinct-patients are for a test set. Add --test SRC, or leave them out.")
    paths = [arguments.as_path(each) for each in (source, test) if each is not None]
    unnamed = [path for path in paths if not names_patients(path)] or paths
    collection, *tested = (
        read_collection(path, arguments.as_groups(groups), patient_pattern)
        if path in unnamed
        else read_collection(path)
        for path in paths
    )
    test_resolution = arguments.as_optional_resolution(test_mpp, "--test-mpp")
    return study.compare(
        collection,
        arguments.as_path(output),
        arguments.as_texts(recipes),
        nuclei_model=arguments.as_optional_path(nuclei),
        settings=arguments.as_settings(settings),
        repeats=repeats,
        table=None if table is None else published_table("DANet", table),
        external=study.ExternalSet(tested[0], test_resolution, distinct_patients) if tested else None,
        mpp=arguments.as_optional_resolution(mpp, "--mpp"),
        folds=arguments.as_fold_numbers(folds),
        device=device,
        announce=announce,
    )
