"""The scales of colours for layers that show a number. They are the same on all slides, so that those compare."""

from dataclasses import dataclass

from nnunet_ext.imaging.colours import Colour

# From dark to light, so that their order shows without colour vision too.
_RAMP = [
    (40, 20, 110),
    (45, 65, 160),
    (35, 110, 180),
    (25, 150, 165),
    (45, 180, 120),
    (120, 205, 75),
    (200, 220, 45),
    (255, 235, 60),
    (255, 250, 170),
    (255, 255, 255),
]


@dataclass(frozen=True)
class Scale:
    """Each colour of a layer, by the least value that has it. Values below the first stay clear."""

    title: str
    colours: dict[float, Colour]


_TENTHS = {tenths / 10: colour for tenths, colour in enumerate(_RAMP[:9], start=1)}
DENSITY = Scale("Objects per mm²", {25 * 2**step: colour for step, colour in enumerate(_RAMP)})
PROBABILITY = Scale("Probability", _TENTHS)
DISAGREEMENT = Scale("Share of folds that dissent", _TENTHS)
