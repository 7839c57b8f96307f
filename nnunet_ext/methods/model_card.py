"""The `README.md` of an exported model: what it predicts, what it learnt from, how well it did, and on what terms."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_ext.methods.document import Document
from nnunet_ext.methods.prediction import about_cleanup, about_windows
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.methods.training import about_versions
from nnunet_ext.methods.wording import listed, micrometres, named, paragraph
from nnunet_ext.models.card import ModelCard
from nnunet_ext.runtime.versions import versions_of
from nnunet_ext.storage.files import write_text

README_FILE = "README.md"
_NO_SCORES = "No held-out score is recorded for this model. Score it on annotated slides before you rely on it."
_LIMITS = (
    "It is for research, not for diagnosis. The scores hold for tissue like the training data. On slides of another "
    "organ, lab or scanner, check it against some annotations first."
)


def write_model_card(card: ModelCard, provenance: Provenance, folder: Path) -> None:
    """Gives the exported model in `folder` its card, and the account from which later texts are written."""
    write_text(folder / README_FILE, model_card(card, provenance))
    provenance.export_to(folder)


def model_card(card: ModelCard, provenance: Provenance, package_notes: Sequence[str] = ()) -> str:
    """The file's content. `package_notes` are for a package that another program runs, and say how."""
    document = Document(f"A model that segments {listed(card.class_names)}")
    document.paragraphs([_about_input(card), _LIMITS])
    document.items("Classes", [f"{value} in the mask is {name}." for name, value in card.classes.items()])
    if package_notes:
        document.section("Using it", package_notes)
    else:
        document.section("Using it", [paragraph(_about_prediction(card))])
        stated = "" if card.resolution else " --model-mpp MPP"
        document.commands([f"nnunet-ext segment SLIDES -m THIS_FOLDER -o RESULTS{stated}"])
    document.section("Data and training", provenance.making)
    document.section("Validation", provenance.scores or [_NO_SCORES])
    terms = provenance.terms or ["The terms of its data and of any pretrained weights are not recorded."]
    document.items("Terms", [*terms, "Whoever trained the model may have set further terms."])
    document.section("Versions", [f"It was exported with {about_versions(versions_of('nnunetv2', 'torch'))}."])
    return document.finished()


def _about_input(card: ModelCard) -> str:
    resolution = f"at {micrometres(card.resolution)}" if card.resolution else "at a resolution that was not recorded"
    folds = "one network" if card.folds == ["all"] else f"the weights of {named('fold', card.folds)}"
    return (
        f"Its name is {card.name}, and its dataset {card.dataset}. It has {folds}, and takes RGB images {resolution}."
    )


def _about_prediction(card: ModelCard) -> list[str]:
    windows = about_windows(card.patch_size, card.prediction.overlap, card.prediction.mirror and bool(card.mirror_axes))
    return ["These were its settings.", windows, *about_cleanup(card.shipped_cleanup, card.has_borders)]
