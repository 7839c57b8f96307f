"""A slide's `summary.json`, and the upgrade of those that earlier releases wrote."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.camelyon16 import LesionHits
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.imaging.profile_use import ProfileUse
from nnunet_ext.objects.cleanup import ClassCleanup
from nnunet_ext.segmentation import result_folders as names
from nnunet_ext.segmentation.compartment_counts import SlideCounts
from nnunet_ext.segmentation.familiarity import Familiarity
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.outlines.contents import Contents
from nnunet_ext.storage.files import digest_of, write_json
from nnunet_ext.storage.outputs import read_our_json

LeftOut = Literal["", "training slide", "training patient", "drafted"]
_BEFORE_GLASS_WAS_LEFT_OUT = "Made by nnunet-ext 0.1.0, which counted glass and specks in classes. Segment it again."
_BEFORE_INK_WAS_LEFT_OUT = (
    "Made by nnunet-ext 0.2.0, which counted ink as tissue and missed most fat, so its figures do not compare with "
    "newer ones. Name the slide in `segment` to make it again."
)


class SlideFacts(BaseModel, frozen=True):
    """The slide that was segmented. `modified` is in nanoseconds. `content` and `sha256` are hashes of it."""

    path: str
    scene: int | None = None
    bytes: int
    modified: int
    content: str | None = None
    sha256: str | None = None
    width: int
    height: int
    mpp: Resolution
    origin: tuple[int, int] = (0, 0)

    def is_of(self, file: SlideFile) -> bool:
        """Whether `file` is that slide, wherever it lies. It is read only if its size and time do not tell."""
        stamp = stamp_of(file)
        if (self.bytes, self.scene) != (stamp["bytes"], stamp["scene"]):
            return False
        if (self.path, self.modified) == (stamp["path"], stamp["modified"]):
            return True
        if self.content:
            return self.content == content_hash(file)
        if self.sha256:
            return self.sha256 == file.digest()
        # Release 0.1.0 kept no hash.
        original = Path(self.path)
        if original.is_file() and self.path != stamp["path"]:
            return digest_of([original]) == file.digest()
        return bool(self.modified == stamp["modified"])


def stamp_of(file: SlideFile) -> dict[str, Any]:
    """The fields of `SlideFacts` that say where a slide lies and when it was last written."""
    modified = max(path.stat().st_mtime_ns for path in file.files)
    return {"path": str(file.path.resolve()), "scene": file.scene_number, "bytes": file.size, "modified": modified}


class ModelFacts(BaseModel, frozen=True):
    """The model that segmented a slide. `digest` is a hash of it."""

    name: str
    dataset: str
    folds: list[str]
    labels: dict[str, int]
    colours: dict[str, Colour] = {}
    digest: str


class Settings(BaseModel, frozen=True):
    """How the slide was segmented. `cleanup` is in square micrometres, and release 0.1.0 had none."""

    cleanup: dict[str, ClassCleanup] | None = None
    overlap: float
    mirror: bool
    exact: bool = False
    probabilities: bool = False
    disagreement: bool = False
    asap: bool = False
    editable: bool = False
    as_nnunet: bool = False
    model_mpp: Resolution


class MaskFacts(BaseModel, frozen=True):
    """The pixel grid of `mask.ome.tif` or `tissue.ome.tif`."""

    width: int
    height: int
    mpp: Resolution


class TissueFacts(BaseModel, frozen=True):
    """How the tissue was decided. The areas are of the whole slide, and `slide_tissue_mm2` includes what ink hides."""

    source: Literal["found", "drawn"]
    keep_ink: bool
    grid: MaskFacts
    ink_mm2: float
    slide_tissue_mm2: float


class ClassMeasures(BaseModel, frozen=True):
    """The area and the objects of one class, on a slide or in a region."""

    area_mm2: float
    objects: int = Field(alias="lesions")
    longest_axis_mm: float | None = None
    share_of_tissue: float | None
    largest_long_axis_mm: float | None = None


class RegionMeasures(BaseModel, frozen=True):
    """The areas and classes of one region. `kind` is the class that it was drawn with."""

    kind: str = Field(alias="class")
    area_mm2: float
    tissue_area_mm2: float
    tissue_under_ink_mm2: float | None = None
    classes: dict[str, ClassMeasures]


class Bed(BaseModel, frozen=True):
    """The tumour bed, for the tumour and stroma `classes`. `file` is the hash of the outline that was written of it."""

    source: Literal["drawn", "derived"]
    area_mm2: float
    tumour_mm2: float
    stroma_mm2: float
    classes: dict[str, list[str]]
    ratios: dict[str, float | None]
    file: str | None = None


class ClassAreas(BaseModel, frozen=True):
    """Square millimetres of one class, within what was scored."""

    predicted: float
    annotated: float
    both: float


class ClassObjects(BaseModel, frozen=True):
    """The objects of one class within what was scored, and the long axis of the longest."""

    predicted: int
    annotated: int
    predicted_longest_mm: float
    annotated_longest_mm: float


class Scores(BaseModel, frozen=True):
    """A slide against its annotation. `key` is a hash of all that they depend on, and `pixels` one of its thumbnail.

    `objects` is empty on a partly marked slide, whose marks are no objects. `hits` are for Camelyon16's figures.
    `runs_compared` is the number of results whose outlines were searched for drafts.
    """

    dice: float | None
    dice_by_class: dict[str, float | None]
    unscored: list[str]
    areas_mm2: dict[str, ClassAreas]
    tissue_area_mm2: float
    objects: dict[str, ClassObjects]
    left_out: LeftOut
    has_lesions: bool
    hits: LesionHits | None
    warnings: list[str]
    pixels: str
    runs_compared: int
    key: str


class Timings(BaseModel, frozen=True):
    """Where and by what a slide was predicted, and how long each step took. Earlier releases left texts empty."""

    device: str
    hardware: str = ""
    engine: str = ""
    versions: dict[str, str] = {}
    windows: int
    prediction_seconds: float
    output_seconds: float = 0
    tissue_seconds: float = 0


class SlideSummary(BaseModel, frozen=True):
    """All figures of one slide. `key` is a hash of what its extraction depended on, and `tables_key` of what followed.

    `made_by` is the release that made a result without such a key. The fields from `ratios` on come from tabulating.
    `files` has the hashes of those of its files that tabulating reads. Earlier releases knew nothing of ink.
    `outlines` says what the file of `--outlines` held, if the objects came from one.
    """

    format_version: Literal[3] = 3
    notice: str = RESEARCH_ONLY
    slide: SlideFacts
    model: ModelFacts
    outlines: Contents | None = None
    settings: Settings
    key: str
    made_by: Literal["0.1.0", "0.2.0"] | None = None
    mask: MaskFacts
    tissue: TissueFacts | None = None
    tissue_area_mm2: float
    tissue_under_ink_mm2: float | None = None
    classes: dict[str, ClassMeasures]
    regions: dict[str, RegionMeasures] = {}
    warnings: list[str]
    colour_profile: ProfileUse | None = None
    peak_probability: float
    appearance: dict[str, float] | None = None
    familiarity: Familiarity | None = None
    fold_disagreement: float | None = None
    timings: Timings
    files: dict[str, str] = {}
    ratios: dict[str, float | None] = {}
    tumour_bed: Bed | None = None
    compartments: SlideCounts | None = None
    lymph_node: dict[str, float | str] = {}
    flags: dict[str, str] = {}
    scores: Scores | None = None
    tables_key: str = ""

    @property
    def all_warnings(self) -> list[str]:
        return [*self.warnings, *self.flags.values()]

    @property
    def scoring_warnings(self) -> list[str]:
        return self.scores.warnings if self.scores else []

    def missing_files(self, folder: Path) -> list[str]:
        """The names of the result's needed files that are no longer in `folder`."""
        return [name for name in (*self.files, names.OUTLINES_FILE) if not (folder / name).is_file()]

    def changed_files(self, folder: Path) -> list[str]:
        """The names of those of its `files` that were changed or deleted."""
        now = hashes_of_result(folder)
        return [name for name, digest in self.files.items() if now.get(name) != digest]

    def as_dict(self) -> dict[str, Any]:
        """The content of its file, without the sections that do not apply."""
        content = self.model_dump(mode="json", by_alias=True)
        content["tumour_bed"] = content["tumour_bed"] or {}
        optional = ("regions", "scores", "outlines", "compartments")
        return {key: value for key, value in content.items() if value or key not in optional}

    def save(self, folder: Path) -> None:
        """Writes `summary.json` into `folder`."""
        write_json(folder / names.SUMMARY_FILE, self.as_dict())


def hashes_of_result(folder: Path) -> dict[str, str]:
    """The hashes of the files that tabulating reads, for `SlideSummary.files`."""
    needed = (names.MASK_FILE, names.TISSUE_FILE, names.OBJECTS_FILE, names.DETECTIONS_FILE, names.REGIONS_FILE)
    return {name: digest_of([folder / name]) for name in needed if (folder / name).is_file()}


def read_summary(folder: Path) -> SlideSummary | None:
    """Reads the summary of a result of any release. It is None unless `folder` is a slide's result."""
    file = folder / names.SUMMARY_FILE
    if (content := read_our_json(file, "notice", "slide")) is None:
        return None
    try:
        content = _upgraded(content) if content["format_version"] == 1 else content
        content |= {"format_version": 3} if content["format_version"] == 2 else {}
        return SlideSummary.model_validate(content | {"tumour_bed": content.get("tumour_bed") or None})
    except (ValidationError, KeyError) as error:
        raise FileError(file, f"is damaged, or from a newer nnunet-ext. Move its folder away. {error}") from error


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """From version 1. Its scores go, since nothing checked them for drafts or training slides."""
    content = {key: value for key, value in old.items() if key != "scores"} | {"format_version": 2}
    if "warnings" not in old:
        return content | {"made_by": "0.1.0", "warnings": [_BEFORE_GLASS_WAS_LEFT_OUT]}
    regions = {name: _with_classes_as_tissue(region) for name, region in old.get("regions", {}).items()}
    warnings = [*old["warnings"], _BEFORE_INK_WAS_LEFT_OUT]
    return _with_classes_as_tissue(content) | {"made_by": "0.2.0", "regions": regions, "warnings": warnings}


def _with_classes_as_tissue(measures: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2.0 counted what a class covers just beyond the tissue's edge in its area, but not in its share."""
    classes, before = measures["classes"], measures["tissue_area_mm2"]
    beyond = sum(old["area_mm2"] - (old["share_of_tissue"] or 0) * before for old in classes.values())
    tissue = before + max(round(beyond, 12), 0)
    shares = {name: old["area_mm2"] / tissue if tissue else None for name, old in classes.items()}
    classes = {name: old | {"share_of_tissue": shares[name]} for name, old in classes.items()}
    return measures | {"tissue_area_mm2": tissue, "classes": classes}
