"""The overlays that a slide's result offers, each with the key to its colours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from nnunet_ext.imaging.colours import IGNORED_COLOUR, Colour, error_key
from nnunet_ext.segmentation import result_folders as files
from nnunet_ext.segmentation.tissue_map import GROUND_COLOURS
from nnunet_ext.viewer import tiles
from nnunet_ext.viewer.cohort import ShownSlide
from nnunet_ext.viewer.scales import DENSITY, DISAGREEMENT, PROBABILITY, Scale


@dataclass(frozen=True)
class Layer:
    """An overlay that the page can choose. `draw` takes a tile and the labels to hide.

    `legend` names its colours other than the classes'. Its `scale` applies from `scale_from_mpp` micrometres a pixel
    on. `group` is its heading in the list of layers, if it has one.
    """

    title: str
    draw: Callable[[tiles.Tile, set[int]], bytes]
    legend: Mapping[str, Colour] = field(default_factory=dict)
    scale: Scale | None = None
    scale_from_mpp: float = 0
    group: str = ""


def layers_of(shown: ShownSlide) -> dict[str, Layer]:
    """The layers by the key that addresses use. The first is the one that the page starts with."""
    result, summary = shown.result, shown.result.summary
    layers = {}
    if summary.compartments:
        colours, draw = tiles.compartment_colours(shown), partial(tiles.objects_in_compartments_tile, shown)
        layers["within"] = Layer("Objects in compartments", draw, colours, DENSITY, tiles.MAX_MPP_FOR_OBJECTS)
        layers["compartments"] = Layer("Compartments", partial(tiles.compartment_tile, shown), colours)
    title = "Outlines" if summary.outlines else "Prediction"
    layers["prediction"] = Layer(title, partial(tiles.class_tile, shown, files.MASK_FILE))
    if shown.has(files.OBJECTS_FILE):
        layers["density"] = Layer("Density of objects", partial(tiles.density_tile, shown), scale=DENSITY)
    if summary.scores and shown.has(files.REFERENCE_FILE):
        draw = partial(tiles.class_tile, shown, files.REFERENCE_FILE)
        layers["reference"] = Layer("Reference", draw, {"not scored": IGNORED_COLOUR})
        layers["errors"] = Layer("Errors", partial(tiles.error_tile, shown), error_key(len(result.colours)))
    if shown.has(files.DISAGREEMENT_FILE):
        draw = partial(tiles.share_tile, shown, files.DISAGREEMENT_FILE, 0, DISAGREEMENT)
        layers["disagreement"] = Layer("Disagreement of folds", draw, scale=DISAGREEMENT)
    if summary.tissue and shown.has(files.TISSUE_FILE):
        legend = {ground.title: colour for ground, colour in GROUND_COLOURS.items()}
        layers["tissue"] = Layer("What was left out", partial(tiles.left_out_tile, shown), legend)
    for channel, name in enumerate(shown.probability_classes):
        if result.labels[name]:
            draw = partial(tiles.share_tile, shown, files.PROBABILITIES_FILE, channel, PROBABILITY)
            title = f"Probability of {name}"
            layers[f"probability{channel}"] = Layer(title, draw, scale=PROBABILITY, group="Probabilities")
    return layers
