"""`segment --annotations`: finds each slide's truth and scores the results against it."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from nnunet_ext.results.preview import write_comparison
from nnunet_ext.results.result_folders import COMPARISON_FILE, DETECTIONS_FILE, REFERENCE_FILE, SUMMARY_FILE, UNFINISHED
from nnunet_ext.results.stored import StoredResult
from nnunet_ext.runtime.progress import Announce, track
from nnunet_ext.runtime.workers import result_or_error
from nnunet_ext.slides import camelyon16
from nnunet_ext.slides.annotations.finding import find_annotations
from nnunet_ext.slides.annotations.loading import (
    AnnotatedSlide,
    AnnotationOptions,
    LabelSource,
    LoadedLabels,
    label_sources,
)
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.tissue import find_tissue
from nnunet_ext.storage.files import atomic_path, file_stamps, reuse_key, write_json, write_text
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.outputs import OutputFolder
from nnunet_ext.storage.tables import read_table

CHALLENGE_FOLDER = "camelyon16"
_NOTHING_DONE = "Nothing was segmented:"


@dataclass(frozen=True)
class ReferenceAnnotations:
    """The annotation files in `folder`. The model's own class names need no label in `reading`."""

    folder: Path
    reading: AnnotationOptions = AnnotationOptions()

    def for_slides(
        self, slides: Sequence[SlideFile], model_labels: Mapping[str, int], as_camelyon16: bool
    ) -> tuple[dict[SlideFile, LabelSource], list[str]]:
        """Also returns warnings."""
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
        return dict(zip(slides, sources, strict=True)), warnings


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
    """`pixels` is the hash of the slide's thumbnail."""

    counts: overlap.Counts
    warnings: list[str]
    has_lesions: bool
    hits: challenge.LesionHits | None
    pixels: str


def score_cohort(
    output: Path,
    summaries: Mapping[str, Summary],
    sources: Mapping[str, LabelSource],
    failures: list[FileError],
    annotations: ReferenceAnnotations,
    as_camelyon16: bool,
    announce: Announce,
) -> Summary:
    """Adds each slide's Dice to its summary. There are no cohort figures if a slide failed: they would mislead."""
    scored: dict[str, Scored] = {}
    stamps = AnnotationStamps()
    for name, summary in track(summaries.items(), "Scoring"):
        source, file = sources[name], sources[name].slide.file
        result = StoredResult(output / name, summary)
        if summary.pop("scores", None):
            # Now, so that after a kill no old score stands beside a new reference.
            write_json(result.folder / SUMMARY_FILE, summary)
        if not (as_camelyon16 and camelyon16.official_name(file.name) in camelyon16.WITHDRAWN):
            reference = {
                "folder": str(annotations.folder.resolve()),
                "name": file.stem,
                "digest": stamps.digest(annotations.folder, file.stem),
                "rules": reuse_key(
                    source.classes.meanings,
                    source.origin,
                    source.objects,
                    source.unlabelled,
                    source.line_width,
                    as_camelyon16,
                ),
            }
            outcome = result_or_error(partial(score_slide, result, as_camelyon16), source)
            if isinstance(outcome, UserError):
                failures.append(about_file(file.path, outcome))
            else:
                scored[name] = outcome
                summary["scores"] = scores_of(outcome.counts, result) | {"reference": reference}
                for warning in outcome.warnings:
                    announce(f"Warning: {warning}")
        write_json(output / name / SUMMARY_FILE, summary)
    if failures or not scored:
        return {}
    counts = np.array([each.counts for each in scored.values()])
    scores = {
        "format_version": 1,
        "slides": len(counts),
        "dice_by_slide": spread(overlap.dice(counts)[:, 1:]),
        "pooled_dice": number(overlap.foreground_dice(counts.sum(0))),
    }
    if as_camelyon16:
        scores["camelyon16"] = _challenge_figures(summaries, scored)
    return scores


def score_slide(result: StoredResult, as_camelyon16: bool, source: LabelSource) -> Scored:
    with source.slide.file.open() as slide:
        tissue = find_tissue(slide, result.level0)
        loaded = source.load(slide, tissue)
        counts = _count_and_keep(result, loaded)
        write_comparison(result.folder / COMPARISON_FILE, slide, tissue, result)
    hits = None
    if loaded.drafted:
        loaded.warnings.append(
            f"{source.slide.file.name} is not scored where a model drafted its outlines and nobody changed them."
        )
    if as_camelyon16 and source.slide.exhaustive and not loaded.drafted:
        hits = challenge.match_detections(_detections(result.folder), loaded.labels, slide.box)
    return Scored(counts, loaded.warnings, bool(loaded.labels.lesions), hits, tissue.digest())


def _count_and_keep(result: StoredResult, truth: LoadedLabels) -> overlap.Counts:
    """Over all that was to be segmented, so that foreground in tissue that was missed counts as missed.

    The reference is saved as it was scored.
    """
    frame, ignored = result.frame, truth.labels.ignore_label
    counts = np.zeros((ignored, 3), np.int64)
    with tempfile.TemporaryDirectory(dir=result.folder.parent / UNFINISHED) as work:
        store = TileStore(Path(work), frame.box)
        for block in frame.box.tiles(2048):
            reference = truth.as_reference(truth.labels.rasterize(frame, block), frame, block)
            if result.regions:
                reference[~result.regions.within(frame, block)] = ignored
            store.write(block, reference)
            predicted = np.where(reference == ignored, reference, result.classes_in(block))
            counts += overlap.count_pixels(reference, predicted, ignored)
        with atomic_path(result.folder / REFERENCE_FILE) as file:
            description = f"The labels of the mask, and {ignored} for what was not scored."
            write_ome_tiff(
                file, {"label": store.pyramid(are_labels=True)}, frame.resolution(result.level0), description
            )
    return counts


def scores_of(counts: overlap.Counts, result: StoredResult) -> Summary:
    by_class = dict(zip(result.labels, counts * result.frame.resolution(result.level0).pixel_mm2, strict=True))
    return {
        "dice": number(overlap.foreground_dice(counts)),
        "dice_by_class": dict(zip(result.labels, map(number, overlap.dice(counts)), strict=True)),
        "areas_mm2": {
            name: {
                "predicted": float(overlap.predicted_pixels(each)),
                "annotated": float(overlap.reference_pixels(each)),
                "both": float(each[overlap.HITS]),
            }
            for name, each in list(by_class.items())[1:]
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
