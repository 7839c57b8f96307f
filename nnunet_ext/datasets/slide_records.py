"""`slides.json`: how each slide of a dataset was read, so that it can be extended or scored whole without options."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.errors import FileError
from nnunet_ext.slides.annotations.loading import AnnotationOptions, Unlabelled
from nnunet_ext.slides.annotations.shapes import Origin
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
        return cls(**{name: getattr(options, name) for name in cls.model_fields})

    def under(self, options: AnnotationOptions) -> AnnotationOptions:
        """`options`, with these values for those that it leaves open."""
        return replace(options, **{name: getattr(options, name) or value for name, value in self})


class TissueUse(BaseModel):
    """Square millimetres of a slide's tissue. `unmarked` is the part of `background` outside every outline."""

    total: float = 0
    background: float = 0
    unmarked: float = 0
    ignored: float = 0


class SlideRecord(BaseModel):
    """`annotation` and `pixels` are hashes. `picture` and `caption` are the slide's in the overview."""

    annotation: str | None
    pixels: str
    mpp: tuple[float, float]
    reading: Reading
    is_complete: bool
    is_exhaustive: bool
    is_partial: bool
    has_drafts: bool
    tissue: TissueUse
    caption: str = ""
    picture: str = ""


class SlideRecords(BaseModel):
    format_version: Literal[1] = 1
    slides: dict[str, SlideRecord] = {}


def read_slide_records(dataset: Path) -> dict[str, SlideRecord]:
    """Empty for a dataset of patches, or one that release 0.1.0 made."""
    file = dataset / SLIDES_FILE
    try:
        return SlideRecords.model_validate(read_json(file)).slides if file.is_file() else {}
    except ValidationError as error:
        raise FileError(file, f"is damaged, or from a newer nnunet-ext: {error}") from error
