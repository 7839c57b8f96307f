"""`slides.json`: how each slide of a dataset was read, so that it can be extended or scored whole without options."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.profile_use import ProfileUse
from nnunet_ext.imaging.profiles import ColourProfile
from nnunet_ext.options.model import Group
from nnunet_ext.options.shared import AnnotationOptions, Unlabelled
from nnunet_ext.slides.annotations.shapes import Origin
from nnunet_ext.slides.glass_map import GlassMap
from nnunet_ext.storage.files import read_json

SLIDES_FILE = "slides.json"


class Reading(BaseModel, frozen=True):
    """The options for annotations that hold for any slide, and not for one of a certain name."""

    origin: Origin | None = None
    objects: tuple[str, ...] = ()
    instances: bool = False
    unlabelled: Unlabelled | None = None
    line_width: float | None = None

    @classmethod
    def of(cls, options: AnnotationOptions) -> "Reading":
        """Picks them out of a command's options."""
        return cls(**{name: getattr(options, name) for name in cls.model_fields})

    def under(self, options: Group) -> Group:
        """`options`, with these values for those that it leaves open."""
        return options.but(**{name: getattr(options, name) or value for name, value in self})


class TissueUse(BaseModel):
    """Square millimetres of a slide's tissue. `unmarked` is the part of `background` outside every outline."""

    total: float = 0
    background: float = 0
    unmarked: float = 0
    ignored: float = 0


class RoundRecord(BaseModel):
    """What one file gave a slide. `annotation` is the file's hash, and `summary` is what the converter said of it."""

    dataset: str
    annotation: str | None
    summary: str = ""


class Thumbnail(BaseModel):
    """A small picture of a slide and its labels, as data URLs. They lie apart, since the colours are chosen later."""

    image: str
    labels: str


class SlideRecord(BaseModel):
    """How one slide of a dataset was read, and what it gave.

    `annotation`, `pixels` and `content` are hashes. `thumbnail` and `caption` are for the overview. `size` is
    in level-0 pixels, and `labelling` is a file's name. Version 1 lacks `size`, `labelling`, `content` and `rounds`.
    Versions 1 and 2 lack `glass`. Versions up to 3 lack `thumbnail` and `profile`, the slide's own colour profile.
    That is kept whole as `converted_from` where the tiles were converted.
    """

    annotation: str | None
    pixels: str
    content: str | None = None
    size: tuple[int, int] | None = None
    mpp: tuple[float, float]
    reading: Reading
    is_complete: bool
    is_exhaustive: bool
    is_partial: bool
    has_drafts: bool
    can_be_scored: bool = True
    tissue: TissueUse
    glass: GlassMap | None = None
    profile: ProfileUse | None = None
    converted_from: ColourProfile | None = None
    labelling: str | None = None
    rounds: list[RoundRecord] = []
    caption: str = ""
    thumbnail: Thumbnail | None = None

    @property
    def hashes(self) -> tuple[str, ...]:
        """The slide's hashes. Its copies share at least one."""
        return tuple(filter(None, (self.pixels, self.content)))


class SlideRecords(BaseModel):
    """The content of `slides.json`."""

    format_version: Literal[1, 2, 3, 4] = 4
    slides: dict[str, SlideRecord] = {}


def read_slide_records(dataset: Path) -> dict[str, SlideRecord]:
    """A dataset's slides by name. Empty for a dataset of patches, or one that release 0.1.0 made."""
    file = dataset / SLIDES_FILE
    try:
        records = SlideRecords.model_validate(read_json(file)) if file.is_file() else SlideRecords()
    except ValidationError as error:
        raise FileError(file, f"is damaged, or from a newer nnunet-ext: {error}") from error
    if records.format_version == 1:
        for record in records.slides.values():
            record.rounds = [RoundRecord(dataset=dataset.name, annotation=record.annotation)]
    return records.slides
