"""A slide's two pictures in the overview: one of its labels, and one of its tiles, whose frames would hide those."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from dataset_conversion.pipeline.cases import Case
from nnunet_ext.datasets.slide_records import SlideRecord, Thumbnail
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.imaging.overlays import data_url, from_data_url, labels_overlay, outline_onto, paled
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import Tissue

# None is one of the classes' own. They lie on grey, where they cannot be taken for a stain.
TILE_COLOURS = {"grid": (40, 40, 220), "sampled": (220, 0, 110)}
TISSUE_COLOUR = (30, 30, 30)
_LABELS_SIDE, _TILES_SIDE = 520, 300
_IGNORED = 255


def thumbnail_of(slide: Slide, tissue: Tissue, labels: SlideLabels) -> Thumbnail:
    """What a slide's record keeps for its pictures. The image has the tissue's outline."""
    frame, pixels = tissue.sharp_view(slide, _LABELS_SIDE)
    image, values = Image.fromarray(pixels), labels.rasterize(frame, frame.box)
    outline_onto(image, tissue.mask, TISSUE_COLOUR)
    values = np.where(values == labels.ignore_label, np.uint8(_IGNORED), values)
    return Thumbnail(image=data_url(image), labels=data_url(Image.fromarray(values), "png"))


def slide_pictures(record: SlideRecord, tiles: Sequence[Case], side: int, colours: Mapping[int, Colour]) -> list[str]:
    """The data URLs of the labels and of the `tiles`, which are `side` wide. Earlier releases kept too little."""
    if not (record.thumbnail and record.size):
        return []
    image, labels = from_data_url(record.thumbnail.image), from_data_url(record.thumbnail.labels)
    grey = Image.fromarray(paled(image))
    grey.thumbnail((_TILES_SIDE, _TILES_SIDE))
    draw = ImageDraw.Draw(grey)
    scale_x, scale_y = np.divide(grey.size, record.size)
    for tile in sorted(tiles, key=lambda tile: tile.role == "grid"):
        width, height = side * np.array([tile.mpp_x, tile.mpp_y]) / record.mpp
        corners = (tile.x * scale_x, tile.y * scale_y, (tile.x + width) * scale_x, (tile.y + height) * scale_y)
        draw.rectangle(corners, outline=TILE_COLOURS[tile.role])
    return [data_url(labels_overlay(image, labels, colours, _IGNORED, _LABELS_SIDE)), data_url(grey)]
