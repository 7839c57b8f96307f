"""`nnunet-ext distill`: trains a small model to give a larger one's labels."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.datasets.patients import find_patients
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.evaluation.overlap import foreground_dice
from nnunet_ext.evaluation.summary import number
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.imaging.profile_use import ProfileUse
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.export import export_model, refuse_occupied
from nnunet_ext.inference.feature_fitting import describe_features
from nnunet_ext.inference.large_windows import with_large_windows
from nnunet_ext.inference.windows import Blender
from nnunet_ext.methods.model_card import write_model_card
from nnunet_ext.methods.provenance import Provenance, provenance_of
from nnunet_ext.methods.training import Training
from nnunet_ext.methods.wording import counted, listed, named, paragraph
from nnunet_ext.models.fold_history import read_history
from nnunet_ext.models.model import Model, load_model, warn_of_lacking_cleanup
from nnunet_ext.models.seen import Seen, dataset_of, export_seen, identities
from nnunet_ext.models.training_images import TrainingImage, training_images
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.pages.tables import figure
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.programs import run_nnunet
from nnunet_ext.runtime.progress import Announce, silently, track
from nnunet_ext.slides.appearance import evenly
from nnunet_ext.storage.files import file_stamps, read_json, reuse_key
from nnunet_ext.storage.names import identifier_key
from nnunet_ext.storage.work import atomic_folder, locked, work_folder
from nnunet_ext.trainers.plans import plans_section
from nnunet_ext.training.distillation import scores
from nnunet_ext.training.distillation.teacher_labels import UnlabelledSlide, unlabelled_slides, write_teacher_labels
from nnunet_ext.training.options import DistillOptions

_DATASET, _PLANS = "Dataset001_Lessons", "student"
_MAX_TRAINING_IMAGES, _MAX_SCORED = 5000, 2000


@dataclass(frozen=True)
class Figures:
    """A model's pooled Dice, which is None without cases to score, and its speed in megapixels a second."""

    dice: float | None
    speed: float


@dataclass(frozen=True)
class Distilled:
    """The result of `distill`. `cases` is the number that both models were scored on."""

    folder: Path
    teacher: Figures
    student: Figures
    cases: int
    warnings: list[str]


def distill(options: DistillOptions, announce: Announce = silently) -> Distilled:
    """Trains a small model on `model`'s labels of its training images and any `slides`, and exports it to `output`.

    An interrupted run goes on from a hidden folder beside `output`.
    """
    teacher = load_model(options.model, options.folds)
    output, settings = options.output, options.settings
    refuse_occupied(output)
    warn_of_lacking_cleanup(teacher.card)
    if teacher.card.region_labels:
        raise FileError(teacher.folder, "has region labels, which a student cannot learn. Train it with plain labels.")
    chosen = pick_device(options.device)
    recipe = options.recipe or ("student" if chosen.type == "cuda" else "student-cpu")
    student_recipe = load_recipe(recipe, settings)
    dataset = dataset_of(teacher.folder)
    if dataset and any(len(case.images) > 1 for case in dataset.references):
        raise FileError(dataset.folder, "has a file for each channel. Convert it to RGB with `convert patches`.")
    seen = scores.seen_by(teacher) if dataset else Seen()
    images = evenly(scores.training_images(dataset, seen), _MAX_TRAINING_IMAGES) if dataset else []
    unlabelled = unlabelled_slides(options.slides, teacher.card, options.slide_mpp)
    count = len(images) + sum(len(slide.tiles) for slide in unlabelled)
    if not count:
        raise FileError(
            teacher.folder, "has no training images at hand. Give slides with tissue in them with --slides."
        )
    seen |= _seen_in(unlabelled, dataset)
    for slide in unlabelled:
        use = ProfileUse.of(slide.file.profile(), teacher.card.colour_profile)
        if use.outcome != "as stored":
            announce(f"{slide.file.name}: {use.note}")

    work = output.absolute().with_name(f".distilling-{output.absolute().name}")
    inputs = file_stamps([*images, *(slide.file.path for slide in unlabelled)])
    key = reuse_key(teacher.digest(), teacher.card.shipped_cleanup, inputs, options.slide_mpp, student_recipe)
    lock = Path(f"{work}.lock")
    busy = FileError(output, "is being distilled by another process. Wait for it.")
    with locked(lock, busy), work_folder(work, key):
        labelled = work / folders.RAW / _DATASET
        if not (labelled / DESCRIPTION_FILE).exists():
            announce(f"The teacher labels {len(images)} training images and {count - len(images)} tiles of slides.")
            tiles = (slide.images(teacher.card.colour_profile) for slide in unlabelled)
            pixels = itertools.chain(map(read_rgb, images), *tiles)
            blender = Blender(teacher.card, Backend.for_model(teacher, chosen), teacher.card.prediction.mirror)
            write_teacher_labels(labelled, track(pixels, "Labelling", count), blender)
        announce(f"Training the student with {recipe}. nnU-Net's log is {work / 'training.log'}.")
        folder = _train(work, recipe, settings, student_recipe, chosen)
        trained, lessons = _as_student(folder, teacher), _lessons(labelled, dataset, images, unlabelled)
        # Its trainer took each image for a patient, and had smaller windows. Limits hold for neither.
        describe_features(folder / "fold_0", lessons, chosen, trained.card.patch_size)
        with atomic_folder(output) as draft:
            export_model(trained, draft)
            export_seen(seen, draft, 0)
            cases, warnings = _cases_to_score(dataset, seen)
            figures = _figures([teacher, load_model(draft)], dataset, cases, chosen)
            distilled = Distilled(output, figures[0], figures[1], len(cases), warnings)
            lessons_text = _about_lessons(len(images), unlabelled)
            write_model_card(trained.card, _provenance(trained, teacher, lessons_text, distilled), draft)
    lock.unlink(missing_ok=True)
    return distilled


def _about_lessons(images: int, slides: Sequence[UnlabelledSlide]) -> str:
    sources = [f"{counted(images, 'image')} of its training data"] if images else []
    if tiles := sum(len(slide.tiles) for slide in slides):
        sources.append(f"{counted(tiles, 'tile')} of {counted(len(slides), 'further slide')}")
    return f"The teacher labelled {listed(sources)}, and the student learnt from those model-labelled images alone."


def _provenance(student: Model, teacher: Model, lessons: str, result: Distilled) -> Provenance:
    """The student's account, which begins with its teacher's."""
    training, scores = Training(list(map(read_history, student.weights))), []
    if result.cases:
        figures = (
            f"On {counted(result.cases, 'labelled case')} that neither model had trained on, the student's pooled Dice "
            f"was {figure(result.student.dice)}, and the teacher's was {figure(result.teacher.dice)}."
        )
        scores = [paragraph([figures, *result.warnings])]
    own = Provenance(data=lessons, training=training.text(), scores=scores, terms=training.terms())
    used = f"The teacher was {named('fold', teacher.card.folds)} of that model."
    opening = "The model is a student, which was distilled from another model. That model is described first."
    return own.after(provenance_of(teacher), opening, used)


def _seen_in(slides: Sequence[UnlabelledSlide], dataset: RawDataset | None) -> Seen:
    """A slide's patient is known only where the dataset has the slide, or a pattern that fits its name."""
    names = [identifier_key(slide.file.name) for slide in slides]
    seen = Seen(
        patients=names, slides=names, pixels=[each for slide in slides for each in slide.hashes], has_all_hashes=True
    )
    if dataset is None:
        return seen
    known = (identities(dataset, case.name) for case in dataset.references)
    patients = [patient for patient, slide, hashes in known if seen.includes(patient, slide, hashes)]
    for slide in slides:
        with suppress(UserError):
            found = find_patients({slide.file.name: slide.file.names}, None, dataset.settings.get("patient_pattern"))
            patients += map(identifier_key, (found or {}).values())
    return seen | Seen(patients=patients, has_all_hashes=True)


def _lessons(
    labelled: Path, dataset: RawDataset | None, images: Sequence[Path], slides: Sequence[UnlabelledSlide]
) -> list[TrainingImage]:
    """The student's training images, with the patients and slides that they came from."""
    known = training_images(dataset, list(dataset.training_images)) if dataset else []
    by_file = {image.file: (image.patient, image.slide) for image in known}
    origins = [by_file.get(file, (file.name, file.name)) for file in images]
    origins += [(slide.file.name, slide.file.name) for slide in slides for _ in slide.tiles]
    files = RawDataset(labelled).training_images
    return [TrainingImage(files[f"lesson{number}"], *origin) for number, origin in enumerate(origins)]


def _train(work: Path, recipe_name: str, settings: Sequence[str], recipe: Recipe, device: torch.device) -> Path:
    """With nnU-Net folders of its own, so that the user's gain no dataset."""
    variables = {name: str(work / name) for name in folders.VARIABLES}
    log = work / "training.log"
    planning = ["plan", "-d", "1", "--recipe", recipe_name, "--name", _PLANS, *(f"--set={each}" for each in settings)]
    run_nnunet("nnunet-ext", planning, log, variables)
    training = ["1", "2d", "0", "--c", "-tr", recipe.trainer, "-p", _PLANS, "-device", device.type]
    run_nnunet("nnUNetv2_train", training, log, variables)
    return work / folders.RESULTS / _DATASET / f"{recipe.trainer}__{_PLANS}__2d"


def _as_student(folder: Path, teacher: Model) -> Model:
    """It has learnt the teacher's thresholds, and takes over the rest of its clean-up."""
    student, card = load_model(folder), teacher.card
    sizes = {name: each.model_copy(update={"threshold": 0.5}) for name, each in card.shipped_cleanup.classes.items()}
    keys = ("dataset", "mpp", "colours", "appearance", "colour_profile", "keep_ink", "lacks_cleanup")
    inherited = {key: getattr(card, key) for key in keys}
    own = {"name": f"student of {card.name}", "cleanup": Cleanup(unit=card.shipped_cleanup.unit, classes=sizes)}
    student = Model(folder, student.card.model_copy(update=inherited | own), student.weights)
    labels = plans_section(read_json(folder / "plans.json"))["found"].get("labels")
    return with_large_windows(student, labels["case_side"]) if labels else student


def _cases_to_score(dataset: RawDataset | None, seen: Seen) -> tuple[list[Reference], list[str]]:
    cases, warnings = [], []
    if dataset:
        cases = [case for split in ("train", "test") for case in scores.unseen_cases(dataset, seen, split)]
    if dataset and not cases:
        slides = Seen(slides=seen.slides, pixels=seen.pixels)
        cases = scores.unseen_cases(dataset, slides, "test")
        warnings = ["The scored test cases are of patients that were trained on, which flatters both models."]
    if not cases:
        warnings = [
            "There is no labelled case that neither model trained on, so the student's Dice is unknown. Distil one "
            "fold with --folds, or score it on other slides with `segment --annotations`."
        ]
    return evenly(cases, _MAX_SCORED), warnings


def _figures(
    models: Sequence[Model], dataset: RawDataset | None, cases: Sequence[Reference], device: torch.device
) -> list[Figures]:
    dice = [
        number(foreground_dice(scores.counts_of(model, dataset, cases, device))) if dataset and cases else None
        for model in models
    ]
    return list(map(Figures, dice, scores.speeds_of(models, device)))
