"""`segment --annotations`: finds each slide's truth and scores the results against it."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError, UserError, about_file, refuse_all
from nnunet_ext.evaluation import camelyon16 as challenge
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.ranking import area_under_curve
from nnunet_ext.evaluation.summary import Summary, number, spread
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.inference.tile_store import TileStore, write_ome_tiff
from nnunet_ext.models.seen import Candidate
from nnunet_ext.results.cohort_tables import DRAFTED
from nnunet_ext.results.preview import write_comparison
from nnunet_ext.results.result_folders import COMPARISON_FILE, DETECTIONS_FILE, REFERENCE_FILE, SUMMARY_FILE, UNFINISHED
from nnunet_ext.results.stored import StoredResult
from nnunet_ext.results.training_tissue import TrainingTissue
from nnunet_ext.results.whereabouts import outline_files
from nnunet_ext.runtime.progress import Announce, track
from nnunet_ext.runtime.workers import result_or_error
from nnunet_ext.slides import camelyon16
from nnunet_ext.slides.annotations.finding import find_annotations
from nnunet_ext.slides.annotations.loading import (
    AnnotatedSlide,
    AnnotationOptions,
    LabelSource,
    classes_in_files,
    label_sources,
)
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.tissue import find_tissue
from nnunet_ext.storage.files import atomic_path, file_stamps, reuse_key, write_json, write_text
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.outputs import OutputFolder
from nnunet_ext.storage.tables import read_table

CHALLENGE_FOLDER = "camelyon16"
_NOTHING_DONE = "Nothing was segmented:"


@dataclass(frozen=True)
class ReferenceAnnotations:
    """The annotation files in `folder`. The model's own class names need no label in `reading`.

    `distinct_patients` says that the slides and patients are others than the model's own, even where names agree.
    """

    folder: Path
    reading: AnnotationOptions = AnnotationOptions()
    distinct_patients: bool = False

    def for_slides(
        self, slides: Sequence[SlideFile], model_labels: Mapping[str, int], as_camelyon16: bool
    ) -> "References":
        preset = camelyon16.MEANINGS if as_camelyon16 else {}
        classes = ClassMap.for_model(model_labels, self.reading.labels, preset, self.reading.mask_labels)
        found = find_annotations(slides, self.folder)
        refuse_all(_NOTHING_DONE, found.problems)
        if as_camelyon16:
            places = {self.folder.absolute(), *(slide.path.parent for slide in slides)}
            nearby = places | {place.parent for place in places}
            normal = camelyon16.normal_test_slides(path for folder in nearby for path in folder.glob("*.*"))
            annotated = [camelyon16.annotated(slide, found.of.get(slide), normal) for slide in slides]
        else:
            annotated = [AnnotatedSlide(slide, found.of.get(slide)) for slide in slides]
        convention = camelyon16.mask_convention if as_camelyon16 else None
        sources, warnings = label_sources(annotated, classes, self.reading, _NOTHING_DONE, convention)
        unmarked = set(range(1, classes.ignore_label)).difference(*(source.marked for source in sources))
        if unmarked:
            # The slides of this run may lack a class that the folder's other files have.
            unmarked -= classes_in_files(found.orphans, classes, self.reading)
        # Negative slides alone say of every class that it is absent.
        unscored = sorted(unmarked) if len(unmarked) < len(classes.class_names) else []
        return References(dict(zip(slides, sources, strict=True)), unscored, warnings)


@dataclass(frozen=True)
class References:
    """What each slide is scored against. `unscored` are the labels of the classes that no file annotates."""

    sources: dict[SlideFile, LabelSource] = field(default_factory=dict)
    unscored: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class AnnotationStamps:
    """Tells whether slides' annotations have changed. It lists each folder once, however many slides ask."""

    def __init__(self) -> None:
        self._namesakes_in = cache(_files_by_stem)

    def digest(self, folder: Path, name: str) -> str:
        """Of the files in `folder` that could be the slide's annotation, so that a new one counts as a change too."""
        return reuse_key(file_stamps(self._namesakes_in(folder).get(match_key(name), [])))

    def current_scores(self, summary: Summary) -> Summary | None:
        """A slide's scores, unless its annotation has changed since, or it is unknown what they were scored against."""
        reference = summary.get("scores", {}).get("reference")
        if reference and self.digest(Path(reference["folder"]), reference["name"]) == reference["digest"]:
            return dict(summary["scores"])
        return None


def _files_by_stem(folder: Path) -> dict[str, list[Path]]:
    """Each file under every start of its name that ends a word: a_mask.png under a, a_mask and a_mask.png."""
    files = defaultdict(list)
    for path in filter(Path.is_file, sorted(folder.glob("*"))):
        name = match_key(path.name)
        word_ends = [position for position, character in enumerate(name) if not character.isalnum()]
        for end in (*word_ends, len(name)):
            files[name[:end]].append(path)
    return files


@dataclass(frozen=True)
class Scored:
    """One slide against its reference. `pixels` is the hash of its thumbnail, and is empty if it has no tissue."""

    counts: overlap.Counts
    warnings: list[str]
    can_be_scored: bool
    has_lesions: bool
    hits: challenge.LesionHits | None
    pixels: str


@dataclass(frozen=True)
class CohortScoring:
    """Scores the results in `output`. `patient_of` is by result folder, and is empty unless patients were named."""

    output: Path
    annotations: ReferenceAnnotations
    references: References
    training: TrainingTissue
    patient_of: Mapping[str, str]
    as_camelyon16: bool

    def scores(
        self,
        summaries: Mapping[str, Summary],
        files: Mapping[str, SlideFile],
        failures: list[FileError],
        announce: Announce,
    ) -> Summary:
        """Adds each slide's Dice to its summary. There are no cohort figures if a slide failed: they would mislead."""
        scored: dict[str, Scored] = {}
        candidates: dict[str, Candidate] = {}
        stamps, read_as = AnnotationStamps(), {}
        for name, summary in track(summaries.items(), "Scoring"):
            file, result = files[name], StoredResult(self.output / name, summary)
            if summary.pop("scores", None):
                # Now, so that after a kill no old score stands beside a new reference.
                write_json(result.folder / SUMMARY_FILE, summary)
            if self.as_camelyon16 and camelyon16.official_name(file.name) in camelyon16.WITHDRAWN:
                continue
            content = content_hash(file)
            source = replace(self.references.sources[file], outline_files=outline_files(content, result.folder))
            read_as[name] = self._reference_record(source, stamps)
            score = partial(score_slide, result, as_camelyon16=self.as_camelyon16, unscored=self.references.unscored)
            outcome = result_or_error(score, source)
            if isinstance(outcome, UserError):
                failures.append(about_file(file.path, outcome))
                continue
            scored[name] = outcome
            hashes = tuple(filter(None, (outcome.pixels, content)))
            candidates[name] = Candidate(file, result.level0, self.patient_of.get(name, file.stem), hashes)
            for warning in outcome.warnings:
                announce(f"Warning: {warning}")
        left_out = self.training.among(candidates) | {
            name: DRAFTED for name in scored if not scored[name].can_be_scored
        }
        for name, outcome in scored.items():
            summary = summaries[name]
            summary["scores"] = _scores_of(
                outcome.counts, StoredResult(self.output / name, summary), self.references.unscored
            )
            summary["scores"] |= {
                "left_out": left_out.get(name, ""),
                "is_training_known": self.training.is_known,
                "reference": read_as[name],
            }
            write_json(self.output / name / SUMMARY_FILE, summary)
        pooled = {name: outcome for name, outcome in scored.items() if name not in left_out}
        return {} if failures or not pooled else self._pooled_figures(summaries, pooled, left_out)

    def _reference_record(self, source: LabelSource, stamps: AnnotationStamps) -> Summary:
        folder, stem = self.annotations.folder, source.slide.file.stem
        rules = (source.classes.meanings, source.origin, source.objects, source.unlabelled, source.line_width)
        return {
            "folder": str(folder.resolve()),
            "name": stem,
            "digest": stamps.digest(folder, stem),
            "rules": reuse_key(*rules, self.as_camelyon16, self.references.unscored),
        }

    def _pooled_figures(
        self, summaries: Mapping[str, Summary], pooled: Mapping[str, Scored], left_out: Mapping[str, str]
    ) -> Summary:
        counts = np.array([each.counts for each in pooled.values()])
        scores = {
            "format_version": 2,
            "slides": len(counts),
            "dice_by_slide": spread(overlap.dice(counts)[:, 1:]),
            "pooled_dice": number(overlap.foreground_dice(counts.sum(0))),
            "left_out": dict(sorted(left_out.items())),
        }
        if self.as_camelyon16:
            scores["camelyon16"] = _challenge_figures(summaries, pooled)
        return scores


def score_slide(
    result: StoredResult,
    source: LabelSource,
    earlier: Labelling | None = None,
    as_camelyon16: bool = False,
    unscored: Sequence[int] = (),
) -> Scored:
    """`earlier` is what the slide had before the file of `source`, and `unscored` are labels."""
    with source.slide.file.open() as slide:
        tissue = find_tissue(slide, result.level0)
        loaded = source.load(slide, tissue, earlier)
        labels = loaded.labels
        counts = _count_and_keep(result, labels.reference, list(unscored))
        write_comparison(result.folder / COMPARISON_FILE, slide, tissue, result)
    hits = None
    if labels.labelling.has_drafts:
        loaded.warnings.append(f"{source.slide.file.name} is not scored where a model drafted its outlines.")
    elif as_camelyon16 and source.slide.exhaustive:
        hits = challenge.match_detections(_detections(result.folder), labels, slide.box)
    pixels = tissue.digest() if tissue.mask.any() else ""
    return Scored(counts, loaded.warnings, labels.can_be_scored, bool(labels.lesions), hits, pixels)


def _count_and_keep(result: StoredResult, truth: SlideLabels, unscored: list[int]) -> overlap.Counts:
    """Over all that was to be segmented, so that foreground in tissue that was missed counts as missed.

    The reference is saved as it was scored.
    """
    frame, ignored = result.frame, truth.ignore_label
    counts = np.zeros((ignored, 3), np.int64)
    with tempfile.TemporaryDirectory(dir=result.folder.parent / UNFINISHED) as work:
        store = TileStore(Path(work), frame.box)
        for block in frame.box.tiles(2048):
            reference, predicted = truth.rasterize(frame, block), result.classes_in(block)
            if result.regions:
                reference[~result.regions.within(frame, block)] = ignored
            if unscored:
                reference[(reference == 0) & np.isin(predicted, unscored)] = ignored
            store.write(block, reference)
            counts += overlap.count_pixels(reference, np.where(reference == ignored, reference, predicted), ignored)
        with atomic_path(result.folder / REFERENCE_FILE) as file:
            description = f"The labels of the mask, and {ignored} for what was not scored."
            write_ome_tiff(
                file, {"label": store.pyramid(are_labels=True)}, frame.resolution(result.level0), description
            )
    # Where such a class covers an annotated one, that one has its miss.
    counts[unscored] = 0
    return counts


def _scores_of(counts: overlap.Counts, result: StoredResult, unscored: Sequence[int]) -> Summary:
    areas = counts * result.frame.resolution(result.level0).pixel_mm2
    return {
        "dice": number(overlap.foreground_dice(counts)),
        "dice_by_class": dict(zip(result.labels, map(number, overlap.dice(counts)), strict=True)),
        "unscored": [name for name, label in result.labels.items() if label in unscored],
        "areas_mm2": {
            name: {
                "predicted": float(overlap.predicted_pixels(each)),
                "annotated": float(overlap.reference_pixels(each)),
                "both": float(each[overlap.HITS]),
            }
            for (name, label), each in zip(result.labels.items(), areas, strict=True)
            if label and label not in unscored
        },
    }


def _challenge_figures(summaries: Mapping[str, Summary], scored: Mapping[str, Scored]) -> Summary:
    hits = {name: each.hits for name, each in scored.items() if each.hits}
    sensitivities = challenge.froc_sensitivities(list(hits.values()))
    peaks = [summaries[name]["peak_probability"] for name in scored]
    return {
        "slide_auc": area_under_curve(peaks, [each.has_lesions for each in scored.values()]),
        "froc": float(np.mean(sensitivities)) if sensitivities else None,
        "sensitivity_at": dict(zip(map(str, challenge.FALSE_POSITIVE_RATES), sensitivities or (), strict=False)),
        "lesions": sum(len(each.lesions) for each in hits.values()),
        "excluded_from_froc": [name for name in summaries if name not in hits],
    }


def _detections(result: Path) -> NDArray[np.float64]:
    """Rows of probability, x and y.

    The challenge's script holds hits in 32 bits and false positives in 64, which would split ties unless both agree.
    """
    rows = [
        (np.float32(row["probability"]), int(row["x"]), int(row["y"])) for row in read_table(result / DETECTIONS_FILE)
    ]
    return np.array(rows, np.float64).reshape(-1, 3)


def challenge_file(name: str) -> str:
    return f"{CHALLENGE_FOLDER}/{name}.csv"


def write_challenge_files(output: OutputFolder, summaries: Mapping[str, Summary]) -> None:
    """A folder as the challenge's script reads it: probability, x and y, with no header."""
    for name in summaries:
        lines = [f"{probability!r},{x:.0f},{y:.0f}\n" for probability, x, y in _detections(output.path / name).tolist()]
        with output.writing(challenge_file(name)) as file:
            write_text(file, "".join(lines))
