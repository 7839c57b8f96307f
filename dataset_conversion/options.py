"""The cohorts that `convert` knows, and the options of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from nnunet_ext.datasets.protocols import DINO, HTNET, PROTOCOLS, PaperProtocol
from nnunet_ext.errors import UserError
from nnunet_ext.options.model import Declaration, Option, Options
from nnunet_ext.options.shared import (
    DATASET_IDS,
    AnnotationOptions,
    DatasetId,
    Groups,
    Labels,
    MaskOptions,
    PatientPattern,
    Workers,
)
from nnunet_ext.options.values import IN_ANY_CASE, OnePath, OptionalModelName, OptionalPath, Texts
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.options import KeepInk, ResolutionOptions, SquareMpp

_ImageMpp = Annotated[SquareMpp, Option("The images' resolution in micrometres per pixel.", "MPP")]
_Protocol = Annotated[str | None, IN_ANY_CASE, Option("Cut and split the cohort as this paper did.", "PAPER")]


class ConvertOptions(Options):
    """The options that every cohort has. On the command line, `cohort` is the name of the command."""

    positional = ("cohort", "source", "dataset")
    cohort: Annotated[str, IN_ANY_CASE, Option("slides, patches, or a public cohort of `nnunet-ext convert`.")]
    source: Annotated[OnePath, Option("The cohort's folder.", "SRC", is_argument=True)]
    dataset: DatasetId
    name: Annotated[str | None, Option("The dataset's name after its ID. The default is the cohort's.", "NAME")] = None
    borders: Annotated[bool, Option("Teach the rim of each object, so that touching glands or nuclei come apart.")] = (
        False
    )
    seed: Annotated[int, Field(ge=0), Option("Seed for the split and for sampling.")] = 0
    overwrite: Annotated[bool, Option("Replace the dataset with this ID, and its preprocessed cases.")] = False

    @property
    def dataset_name(self) -> str:
        return self.name or COHORTS[self.cohort].dataset_name

    @property
    def paper(self) -> PaperProtocol | None:
        """The protocol that `--protocol` names, for the cohorts that have that option."""
        return PROTOCOLS.get(getattr(self, "protocol", ""))

    @model_validator(mode="after")
    def _refuse_unknown_protocol(self) -> Self:
        known = COHORTS[self.cohort].protocols
        protocol = getattr(self, "protocol", None)
        if protocol not in (None, *known):
            raise UserError(f"--protocol cannot be '{protocol}' here. Choose from: {', '.join(known) or 'none'}.")
        return self


class PatchOptions(ConvertOptions, MaskOptions):
    """The options of `convert patches`."""

    masks: Annotated[OptionalPath, Option("The masks or COCO's JSON, if not in the source.", "PATH")] = None
    mpp: _ImageMpp = None
    keep_ink: KeepInk = False
    groups: Groups = None
    patient_pattern: PatientPattern = None


class EbhiOptions(ConvertOptions):
    """The options of `convert ebhi`."""

    mpp: _ImageMpp = None


class GlasOptions(ConvertOptions):
    """The options of `convert glas`."""

    size: Annotated[int | None, Field(ge=32, le=4096), Option("Resize to a square of this side.", "PX")] = None
    protocol: _Protocol = None


class _Tiles(Options):
    heading = "Tiles and folds"
    tile: Annotated[int | None, Field(ge=32, le=8192), Option("A tile's side. The default is 1024.", "PX")] = None
    grid_tiles: Annotated[int | None, Field(ge=0), Option("Scored tiles a slide; 0 is all. The default is 100.")] = None
    sampled_tiles: Annotated[
        int | None, Field(ge=0), Option("The most tiles of a slide that are only trained on. The default is 100.")
    ] = None
    skip: Annotated[Texts, Option("A slide to leave out. Repeatable; takes *.", "NAME")] = ()
    folds: Annotated[int, Field(ge=2), Option("The number of folds.")] = 5
    test_only: Annotated[bool, Option("Make every slide a test slide.")] = False
    protocol: _Protocol = None
    workers: Workers = None
    dry_run: Annotated[bool, Option("Count tiles and disk space, and write nothing.")] = False


class _LaterRounds(Options):
    heading = "Later rounds"
    extend: Annotated[int | None, DATASET_IDS, Option("Add to this dataset, or correct its slides.", "ID")] = None
    mine: Annotated[OptionalModelName, Option("Put sampled tiles where this model is wrong.", "MODEL")] = None


class SlideOptions(ConvertOptions, AnnotationOptions, ResolutionOptions, _Tiles, _LaterRounds):
    """The options of every cohort of whole slides. `assumed_mpp` is what an extended dataset gave unmarked slides."""

    mpp: Annotated[SquareMpp, Option("The resolution to train at, in micrometres per pixel.", "MPP")] = None
    labels: Labels = ()
    annotations: Annotated[OptionalPath, Option("The annotations, if not beside the slides.", "DIR")] = None
    groups: Groups = None
    patient_pattern: PatientPattern = None
    keep_ink: KeepInk = False
    assumed_mpp: Resolution | None = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.extend is not None and self.cohort != "slides":
            raise UserError("--extend is for your own slides. Use `convert slides`.")
        if self.extend == self.dataset:
            raise UserError("--extend leaves its dataset as it is. Give the new one another ID with -d.")
        if self.cohort == "slides" and self.mpp is None and self.extend is None:
            raise UserError("Give the resolution to train at with --mpp, in micrometres per pixel: 0.5 is about 20x.")
        return self


@dataclass(frozen=True)
class CohortKind:
    """A cohort that can be converted. `protocols` are the papers that say how to cut and split it."""

    dataset_name: str
    summary: str
    options: type[ConvertOptions] = SlideOptions
    protocols: tuple[str, ...] = ()


COHORTS = {
    "slides": CohortKind(
        "Slides",
        "Your own slides with ASAP, ImageScope, QuPath, HALO, NDPA or mask annotations.",
        protocols=(DINO.name,),
    ),
    "patches": CohortKind(
        "Patches", "Images in SRC/images with masks in SRC/masks, or CoNSeP, PanNuke, CoNIC or COCO.", PatchOptions
    ),
    "glas": CohortKind(
        "GlaS", "The GlaS release, or any of its three parts, with folds by patient.", GlasOptions, (HTNET.name,)
    ),
    "ebhi": CohortKind("EBHI", "EBHI-Seg's epithelium, in all six diagnoses, with folds by case.", EbhiOptions),
    "monuseg": CohortKind("MoNuSeg", "MoNuSeg's nuclei, at the images' own resolution."),
    "camelyon16": CohortKind(
        "Camelyon16", "Camelyon16, with its official test set, at 0.97 um/px.", protocols=(HTNET.name, DINO.name)
    ),
    "chtn": CohortKind("CHTN", "CHTN slides at 0.5 um/px, or patches already cut.", protocols=(DINO.name,)),
    "osu": CohortKind("OSU", "OSU slides at 0.25 um/px, or patches already cut.", protocols=(DINO.name,)),
    "tiger": CohortKind(
        "TIGER", "TIGER WSIBULK at 0.5 um/px. Give --test-only for an external test set.", protocols=(DINO.name,)
    ),
}


class AnyCohortsOptions(ConvertOptions):
    """The options of the one function that converts every cohort. It offers all, and checks those of the one chosen."""

    @classmethod
    def declarations(cls) -> list[Declaration]:
        """The options of all cohorts, each once."""
        found: dict[str, Declaration] = {}
        for kind in COHORTS.values():
            for declared in kind.options.declarations():
                found.setdefault(declared.name, declared)
        return list(found.values())

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Any:
        """The options of the cohort that `keywords` names, in that cohort's own class."""
        if (kind := COHORTS.get(str(keywords["cohort"]).lower())) is None:
            raise UserError(f"There is no cohort '{keywords['cohort']}'. Choose from: {', '.join(COHORTS)}.")
        return kind.options.from_keywords(keywords)
