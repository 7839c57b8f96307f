"""`nnunet-ext export`: a self-contained model with no pickle in it, and the card that tells of it."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.comparison.scored_provenance import scored_provenance
from nnunet_ext.exporting.options import LICENCE, ExportOptions
from nnunet_ext.exporting.qupath_package import PACKAGE_FOLDER, refuse_unfit_for_qupath, write_qupath_package
from nnunet_ext.inference.export import export_model, refuse_occupied
from nnunet_ext.methods.model_card import write_model_card
from nnunet_ext.models.model import load_model, warn_of_lacking_cleanup
from nnunet_ext.slides.inputs import profile_of_slide
from nnunet_ext.storage.work import atomic_folder


@dataclass(frozen=True)
class Exported:
    """An exported model. `graph_difference` is how far ONNX's logits are from torch's, as a share of their range.

    `qupath` is the folder of the package for QuPath, if one was asked for.
    """

    folder: Path
    graph_difference: float
    qupath: Path | None = None


def export(options: ExportOptions) -> Exported:
    """Writes `model` to the new folder `output` as safetensors and ONNX, with no pickle in it.

    With `qupath`, a folder in it has the model as TorchScript, for QuPath's bioimage.io extension.
    """
    model = load_model(options.model, options.folds)
    warn_of_lacking_cleanup(model.card)
    model.card.mpp = options.model_mpp or model.card.mpp
    if options.model_profile:
        model.card.colour_profile = profile_of_slide(options.model_profile)
    if options.qupath:
        refuse_unfit_for_qupath(model)
    refuse_occupied(options.output)
    provenance = scored_provenance(model)
    with atomic_folder(options.output) as draft:
        difference = export_model(model, draft)
        write_model_card(model.card, provenance, draft)
        if options.qupath:
            write_qupath_package(
                model, model.networks(), provenance, draft / PACKAGE_FOLDER, options.licence or LICENCE
            )
    return Exported(options.output, difference, options.output / PACKAGE_FOLDER if options.qupath else None)
