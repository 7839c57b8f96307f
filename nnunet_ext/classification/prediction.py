"""`nnunet-ext classify predict`: a table with the class of each image."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nnunet_ext.classification.classifier import NUCLEI_FOLDER, ImagePrediction, classify_image, load_network, read_card
from nnunet_ext.classification.options import ClassifyOptions
from nnunet_ext.classification.patches import layers_of
from nnunet_ext.errors import FileError
from nnunet_ext.models.model import load_model
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently, track
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import find_slides
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.storage.outputs import claim_file, has_columns
from nnunet_ext.storage.tables import write_table


@dataclass(frozen=True)
class Classified:
    """The images that were classified, and the `failures` of those that could not be."""

    rows: list[dict[str, object]]
    failures: list[FileError]

    @property
    def images(self) -> pd.DataFrame:
        """A row for each image: its `label`, and each class's probability and share of the votes."""
        return pd.DataFrame(self.rows)


class Classifier:
    """The finished folds of a saved classifier, which vote together."""

    def __init__(self, folder: Path, device: str | None) -> None:
        self.card = read_card(folder)
        chosen = pick_device(device)
        if not self.card.folds:
            raise FileError(folder, "has no finished fold. Run `nnunet-ext classify train` again to finish one.")
        self._networks = [load_network(folder, self.card, fold, chosen) for fold in self.card.folds]
        self._masks = None
        if self.card.recipe.network.needs_nuclei:
            self._masks = self.card.nuclei_masks(load_model(folder / NUCLEI_FOLDER), chosen)

    def classify(self, slide: Slide, level0: Resolution) -> ImagePrediction:
        """Predicts one image, whose resolution is `level0`."""
        recipe = self.card.recipe
        layers = layers_of(slide, level0, self.card.input_resolution, recipe.input_size, self._masks)
        return classify_image(self._networks, layers, recipe)


def classify(options: ClassifyOptions, announce: Announce = silently) -> Classified:
    """Gives each image the class of most of its patches, and writes the table to the file `output`, if given."""
    classifier, output = Classifier(options.model, options.device), options.output
    card = classifier.card
    if output:
        claim_file(output, lambda file: has_columns(file, "image", "label", "patches"))
    found = find_slides(options.images, recursive=True)
    stated = StatedResolution(override=options.mpp, assumed=Resolution(*card.mpp))
    resolutions = decide_resolutions(found.slides, stated)
    for note in (*found.notes(), *resolutions.notes):
        announce(note)
    failures = found.failures + resolutions.failures
    rows: list[dict[str, object]] = []
    for file in track([file for file in found.slides if file in resolutions.of], "Classifying"):
        try:
            with file.open() as slide:
                prediction = classifier.classify(slide, resolutions.of[file])
        except FileError as problem:
            failures.append(problem)
            continue
        image = str(file.path) if file.scene_number is None else f"{file.path} (scene {file.scene_number})"
        rows.append({"image": image, "label": card.classes[prediction.winner], **prediction.columns(card.classes)})
    if rows and output:
        write_table(output, list(rows[0]), rows)
    return Classified(rows, failures)
