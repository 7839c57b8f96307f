"""What is to be done for one slide, and the keys by which each stage knows that its work still holds."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nnunet_ext.imaging.colours import label_colours
from nnunet_ext.inference.options import BLOCK_SIZE
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup, has_types
from nnunet_ext.recipes.schema import PredictionSettings
from nnunet_ext.segmentation.options import OutputOptions
from nnunet_ext.segmentation.result_folders import UNFINISHED
from nnunet_ext.segmentation.summary import ModelFacts, Settings, SlideFacts, SlideSummary, stamp_of
from nnunet_ext.slides.annotations.loading import LabelSource
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.outlines.source import OutlineSource
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue_rules import TissueRules
from nnunet_ext.storage.files import digest_of, reuse_key
from nnunet_ext.storage.work import locked

# Raise a stage's number when it gives another result from the same input. A new release alone redoes nothing.
_PREDICTION, EXTRACTION = 3, 4


@dataclass(frozen=True, kw_only=True)
class Method:
    """How all slides of a cohort are segmented. `digest` identifies the model, and `mpp` is its resolution.

    `cleanup` is in square micrometres. `as_nnunet` leaves a plain image's glass to the model.
    """

    card: ModelCard
    digest: str
    mpp: Resolution
    cleanup: Cleanup
    overlap: float = PredictionSettings().overlap
    mirror: bool = False
    exact: bool = False
    as_nnunet: bool = False

    @property
    def facts(self) -> ModelFacts:
        """What a slide's summary says of the model."""
        card = self.card
        named = card.model_dump(include={"name", "dataset", "folds", "colours"})
        return ModelFacts(**named, labels=card.classes, digest=self.digest)


@dataclass(frozen=True)
class SlideTask:
    """One slide, whose hash is `content` and whose resolution is `level0`. `folder` gets its result.

    A result of an earlier release is made anew if the slide `is_named` in this run. A result `is_spoilt` if the
    user has changed or deleted a file that is needed. `sha256` is the hash of all its bytes, if that is known already.
    With `outlines`, its objects come from that file, and the method only names their classes.
    """

    file: SlideFile
    content: str | None
    level0: Resolution
    folder: Path
    method: Method
    outputs: OutputOptions = OutputOptions()
    regions: LabelSource | None = None
    tissue: TissueRules = field(default_factory=TissueRules)
    is_named: bool = True
    is_spoilt: bool = False
    block_size: int = BLOCK_SIZE
    show_progress: bool = False
    sha256: str | None = None
    outlines: OutlineSource | None = None

    def slide_facts(self, slide: Slide, sha256: str) -> SlideFacts:
        """What its summary says of the open slide."""
        size = {"width": slide.box.width, "height": slide.box.height}
        return SlideFacts(
            **stamp_of(self.file) | size, content=self.content, sha256=sha256, mpp=self.level0, origin=slide.origin
        )

    @property
    def settings(self) -> Settings:
        method = self.method
        windows = {"overlap": method.overlap, "mirror": method.mirror, "exact": method.exact}
        others = {"cleanup": method.cleanup.classes, "as_nnunet": method.as_nnunet, "model_mpp": method.mpp}
        return Settings.model_validate(windows | others | self.outputs.model_dump())

    def prediction_key(self, where: str | None) -> str:
        """A hash of all that predicting depends on. `where` is the area in which to look, if not the whole slide."""
        method = self.method
        thresholds = [cleanup.threshold for cleanup in method.cleanup.classes.values()]
        windows = (method.mpp, method.overlap, method.mirror, method.exact, method.as_nnunet)
        slide = (self.content, self.level0, self.tissue.key)
        model = (method.digest, method.card.features.digest) if method.card.features else method.digest
        return reuse_key(_PREDICTION, slide, model, windows, thresholds, where)

    @cached_property
    def extraction_key(self) -> str:
        card, source = self.method.card, self.regions
        drawn = source and source.slide.annotation
        regions = source and drawn and (digest_of([drawn]), source.origin, source.objects)
        looks = (card.has_borders, label_colours(card.classes, card.colours))
        outlines = self.outlines.key if self.outlines else ()
        return reuse_key(EXTRACTION, self.prediction_key(None), self.settings, looks, regions, *outlines)

    def is_done_by(self, summary: SlideSummary) -> bool:
        """Whether that result is what extracting would give."""
        if self.is_spoilt:
            return False
        if summary.made_by is None:
            return summary.key == self.extraction_key
        if summary.regions or self.regions or self.is_named:
            return False
        # Earlier releases could cut one object into several types.
        if self.tissue != TissueRules() or has_types(self.method.cleanup, self.method.card.has_borders):
            return False
        old, new = summary.settings, self.settings
        lacks_a_file = any(is_wanted and not getattr(old, name) for name, is_wanted in self.outputs)
        shared = {"overlap", "mirror", "exact", "model_mpp"} | ({"cleanup"} if old.cleanup else set())
        return (
            not lacks_a_file
            and old.model_dump(include=shared) == new.model_dump(include=shared)
            and (summary.model.digest, summary.slide.mpp) == (self.method.digest, self.level0)
            and (not self.file.path.exists() or summary.slide.is_of(self.file))
        )

    def locked(self) -> AbstractContextManager[None]:
        """Keeps other processes from its result, such as a job on Slurm that outlived its command."""
        busy = self.file.failure(f"is being segmented into {self.folder} by another process. Wait for it.")
        return locked(self.folder.parent / UNFINISHED / f"{self.folder.name}.lock", busy)
