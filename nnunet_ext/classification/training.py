"""`nnunet-ext classify train`: cross-validates DANet, and leaves a model and its report."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from nnunet_ext.classification.classifier import (
    CARD_FILE,
    NUCLEI_FOLDER,
    ClassifierCard,
    classify_image,
    load_network,
    new_network,
    read_card,
    weights_file,
)
from nnunet_ext.classification.fitting import Fitting
from nnunet_ext.classification.nuclei import NucleiMasks
from nnunet_ext.classification.options import TrainClassifierOptions, TrainingOptions
from nnunet_ext.classification.patches import Layers, layers_of
from nnunet_ext.classification.report import ClassifierReport, claim_report_folder, record_file, write_report
from nnunet_ext.classification.sources import Collection, LabelledImage, assign_folds, read_collection, resolutions_of
from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.inference.export import export_model
from nnunet_ext.models.model import load_model, warn_of_lacking_cleanup
from nnunet_ext.models.seen import SEEN_FILE
from nnunet_ext.models.weights import save_weights
from nnunet_ext.recipes.loading import load_classifier_recipe
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently, track
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.files import atomic_path, reuse_key, write_json
from nnunet_ext.storage.work import changed_settings, locked

_UNFINISHED = ".unfinished"
_LOCK_FILE = ".training.lock"


def train_classifier(options: TrainClassifierOptions, announce: Announce = silently) -> ClassifierReport:
    """Cross-validates DANet on the labelled images of `source`, and writes the model and its report to `output`.

    `nuclei` may be None for a recipe that sees only the whole image.
    """
    recipe = load_classifier_recipe(options.recipe, options.settings)
    collection = read_collection(options.source, options.groups, options.patient_pattern)
    return train(collection, recipe, options, announce)


def train(
    collection: Collection, recipe: ClassifierRecipe, options: TrainingOptions, announce: Announce
) -> ClassifierReport:
    """Trains a classifier's folds. Finished ones are passed over, and an interrupted one resumes."""
    output, folds = options.output, options.folds
    device = pick_device(options.device)
    masks = nuclei_masks(recipe, options.nuclei, device)
    fold_of = assign_folds(collection, recipe.seed)
    if unknown := sorted(set(folds) - set(fold_of)):
        raise UserError(f"There is no fold {some_of(unknown)}. These images make folds 0 to {max(fold_of)}.")
    resolutions, _ = resolutions_of(collection, options.mpp)
    identity = [
        [image.digest, image.label, fold, resolutions[image]]
        for image, fold in zip(collection.images, fold_of, strict=True)
    ]
    wanted = ClassifierCard(
        classes=collection.classes,
        mpp=np.median(list(resolutions.values()), axis=0).tolist(),
        recipe=recipe,
        nuclei_digest=masks.digest if masks else "",
        data=reuse_key(*identity),
    )
    report_folder = claim_report_folder(output)
    with _claimed(output, wanted) as card:
        write_json(output / SEEN_FILE, collection.as_seen().model_dump())
        if masks:
            # The copy is what `predict` uses. The original's clean-up may have been chosen anew since.
            copy = output / NUCLEI_FOLDER
            masks = card.nuclei_masks(load_model(copy) if copy.exists() else masks.model, device)
        run = _Run(output, card, collection, fold_of, resolutions, masks, device)
        for fold in sorted(set(folds or fold_of) - set(card.folds)):
            announce(f"Training fold {fold} of 0 to {max(fold_of)}.")
            run.train_fold(fold)
        report = write_report(report_folder, card, collection, fold_of, run.layers)
        for image in collection.images:
            run.layers_file(image).unlink(missing_ok=True)
        if not any((output / _UNFINISHED).glob("fold_*.pt")):
            shutil.rmtree(output / _UNFINISHED)
    return report


def nuclei_masks(recipe: ClassifierRecipe, model: Path | str | None, device: torch.device) -> NucleiMasks | None:
    """The source of the nuclei masks that a recipe needs. None for a network that sees only the whole image."""
    if not recipe.network.needs_nuclei:
        return None
    if model is None:
        raise UserError(
            "DANet needs a model of nuclei. Give one with --nuclei, or take a recipe with one backbone on the whole "
            "image, such as danet-single."
        )
    nuclei = load_model(model)
    warn_of_lacking_cleanup(nuclei.card)
    return NucleiMasks(nuclei, nuclei.digest(), device)


@contextmanager
def _claimed(output: Path, wanted: ClassifierCard) -> Iterator[ClassifierCard]:
    """Yields the folder's card, which lists the finished folds."""
    if output.exists() and not (output / CARD_FILE).exists() and any(output.glob("[!.]*")):
        raise FileError(output, "holds other files. Choose a new folder with -o.")
    busy = FileError(output, "is being trained by another process. Wait for it, or stop it.")
    with locked(output / _LOCK_FILE, busy):
        card = read_card(output) if (output / CARD_FILE).exists() else wanted
        if card.folds or any((output / _UNFINISHED).glob("fold_*.pt")):
            _refuse_other_settings(output, card, wanted)
        else:
            # Nothing has been learnt yet, so a corrected command may take the folder over.
            card = wanted
            for outdated in (NUCLEI_FOLDER, _UNFINISHED):
                shutil.rmtree(output / outdated, ignore_errors=True)
            write_json(output / CARD_FILE, _published(card))
        (output / _UNFINISHED).mkdir(exist_ok=True)
        yield card


def _published(card: ClassifierCard) -> dict[str, object]:
    """Without the folder of a weights file, which means nothing on another machine."""
    keys = card.model_dump(mode="json")
    if file := card.recipe.network.backbone_weights:
        keys["recipe"]["network"]["backbone_weights"] = Path(file).name
    return keys


def _refuse_other_settings(output: Path, card: ClassifierCard, wanted: ClassifierCard) -> None:
    differences = changed_settings(_published(card), _published(wanted))
    unused = {"format_version", "folds", "recipe.description", *(() if wanted.nuclei_digest else ["nuclei_digest"])}
    phrases = {
        "data": "the images, labels, patients or resolution changed",
        "nuclei_digest": "the nuclei model changed",
    }
    changes = [
        phrases.get(key, phrase.removeprefix("recipe.")) for key, phrase in differences.items() if key not in unused
    ]
    if changes:
        raise FileError(
            output, f"holds a training with other settings: {'; '.join(changes)}. Choose a new folder with -o."
        )
    card.recipe = wanted.recipe


@dataclass(frozen=True)
class _Run:
    """One call of `train`, in a folder that it has claimed."""

    output: Path
    card: ClassifierCard
    collection: Collection
    fold_of: Sequence[int]
    resolutions: dict[LabelledImage, Resolution]
    masks: NucleiMasks | None
    device: torch.device

    def layers_file(self, image: LabelledImage) -> Path:
        return self.output / _UNFINISHED / f"{image.digest}.npy"

    def layers(self, image: LabelledImage) -> Layers:
        """An image's layers. They are kept on disk, from where a crop costs the same however large the image is."""
        if not (file := self.layers_file(image)).exists():
            with Slide(image.path) as slide, atomic_path(file) as partial:
                scale, side = self.card.input_resolution, self.card.recipe.input_size
                np.save(partial, layers_of(slide, self.resolutions[image], scale, side, self.masks))
        layers: Layers = np.load(file, mmap_mode="r")
        return layers

    def train_fold(self, fold: int) -> None:
        card, images, device = self.card, self.collection.images, self.device
        seed = card.recipe.seed * 1000 + fold
        checkpoint = self.output / _UNFINISHED / f"fold_{fold}.pt"
        torch.manual_seed(seed)
        # First, so that a wrong backbone or missing weights show before the nuclei are found.
        fitting = Fitting(new_network(card.recipe, len(card.classes)), card.recipe, device, checkpoint)
        if self.masks and not (self.output / NUCLEI_FOLDER).exists():
            export_model(self.masks.model, self.output / NUCLEI_FOLDER, onnx=False)
        for image in track(images, "Finding nuclei" if self.masks else "Reading images"):
            self.layers(image)
        learnt = [image for image, each in zip(images, self.fold_of, strict=True) if each != fold]
        files = [[self.layers_file(image) for image in learnt if image.label == label] for label in card.classes]
        history = fitting.run(files, seed, f"Fold {fold}")
        with atomic_path(weights_file(self.output, fold)) as partial:
            save_weights(fitting.network, partial)

        # The scores are those of the saved file, as `predict` will read it.
        network = load_network(self.output, card, fold, device)
        held_out = [image for image, each in zip(images, self.fold_of, strict=True) if each == fold]
        scored = {}
        for image in track(held_out, "Scoring"):
            prediction = classify_image([network], self.layers(image), card.recipe)
            scored[image.digest] = {"patches": prediction.patches.tolist(), "attention": prediction.attention}
        write_json(record_file(self.output, fold), {"format_version": 1, **asdict(history), "held_out": scored})
        card.folds = sorted([*card.folds, fold])
        write_json(self.output / CARD_FILE, _published(card))
        checkpoint.unlink()
