"""`segment --annotations`: finds each slide's truth and scores the results against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_ext.errors import FileError, UserError, refuse_all
from nnunet_ext.evaluation import overlap, whole_slides
from nnunet_ext.evaluation.summary import number, spread
from nnunet_ext.files import visible_files, write_json
from nnunet_ext.inference.slide_result import DETECTIONS_FILE, MASK_FILE, SUMMARY_FILE, Summary
from nnunet_ext.names import class_key, matches_any
from nnunet_ext.pairing import pair_by_stem, stem_of
from nnunet_ext.progress import track
from nnunet_ext.slides import camelyon16
from nnunet_ext.slides.annotations.reading import ANNOTATION_SUFFIXES, read_annotations
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.labels import ClassMap, Meaning, SlideLabels
from nnunet_ext.slides.reader import Slide
from nnunet_ext.tables import read_table

SCORES_FILE = "scores.json"


@dataclass(frozen=True)
class SlideTruth:
    """`official_name` is set for a slide of Camelyon16."""

    slide: Path
    annotation: Path | None
    classes: ClassMap
    official_name: str | None

    def read(self, slide: Slide) -> SlideLabels:
        annotations = read_annotations(self.annotation, slide) if self.annotation else Annotations()
        try:
            return SlideLabels(annotations, self.classes, self.official_name not in camelyon16.PARTLY_ANNOTATED)
        except UserError as error:
            raise FileError(self.annotation or self.slide, str(error)) from error


@dataclass(frozen=True)
class Truths:
    """`labels` are `NAME=VALUE` texts. The model's own class names need none. `negative` are name patterns."""

    folder: Path
    labels: Sequence[str] = ()
    negative: Sequence[str] = ()

    def for_slides(self, slides: Sequence[Path], model_labels: Mapping[str, int]) -> dict[Path, SlideTruth]:
        official = {slide: camelyon16.official_name(stem_of(slide)) for slide in slides}
        is_camelyon = all(official.values()) and [class_key(name) for name in model_labels][1:] == ["tumor"]
        preset: dict[str, Meaning] = {name: label for name, label in model_labels.items() if label}
        preset |= {
            spelling: label
            for name, label in preset.items()
            if class_key(name) == "tumor"
            for spelling in ("tumor", "tumour")
        }
        classes = ClassMap.parse(self.labels, preset | camelyon16.MEANINGS if is_camelyon else preset)
        if classes.ignore_label != len(model_labels):
            raise UserError(f"--label must use the model's label numbers: {dict(model_labels)}.")
        resolved = {slide.resolve() for slide in slides}
        pairing = pair_by_stem(
            slides, [path for path in visible_files(self.folder, ANNOTATION_SUFFIXES) if path.resolve() not in resolved]
        )
        nearby = {
            folder
            for path in (self.folder.absolute(), *(slide.parent for slide in slides))
            for folder in (path, path.parent)
        }
        normal = camelyon16.normal_test_slides(path for folder in nearby if is_camelyon for path in folder.glob("*.*"))
        truths, problems = {}, list(pairing.problems)
        for slide in slides:
            annotation, name = pairing.partners.get(stem_of(slide)), official[slide] if is_camelyon else None
            is_known = name is not None and (
                name.startswith("normal") or name in normal or name in camelyon16.WITHDRAWN
            )
            if annotation is None and not is_known and not matches_any([stem_of(slide), slide.name], self.negative):
                problems.append(
                    FileError(slide, f"has no annotation file in {self.folder}. Add one, or give --negative NAME.")
                )
            truths[slide] = SlideTruth(slide, annotation, classes, name)
        refuse_all("Nothing was segmented:", problems)
        return truths


def score_cohort(
    output: Path, summaries: Mapping[str, Summary], truths: Mapping[str, SlideTruth], failures: list[FileError]
) -> Summary:
    """Adds each slide's Dice to its summary. There are no cohort figures if a slide failed: they would mislead."""
    counts, hits, diagnoses, excluded = [], [], [], []
    for name, summary in track(summaries.items(), "Scoring"):
        truth, level0 = truths[name], Resolution(*summary["slide"]["mpp"])
        if truth.official_name in camelyon16.WITHDRAWN:
            excluded.append(name)
            continue
        try:
            with Slide(truth.slide) as slide:
                labels, frame = truth.read(slide), slide.frame_at(Resolution(*summary["settings"]["model_mpp"]), level0)
        except FileError as error:
            failures.append(error)
            continue
        counts.append(whole_slides.count_slide(output / name / MASK_FILE, frame, labels))
        dice = dict(zip(summary["model"]["labels"], map(number, overlap.dice(counts[-1])), strict=True))
        summary["scores"] = {"dice": number(overlap.foreground_dice(counts[-1])), "dice_by_class": dice}
        write_json(output / name / SUMMARY_FILE, summary)
        if truth.official_name:
            diagnoses.append((summary["peak_probability"], bool(labels.lesions())))
            if truth.official_name in camelyon16.PARTLY_ANNOTATED:
                excluded.append(name)
            else:
                rows = [
                    [row[key] for key in ("probability", "x", "y")]
                    for row in read_table(output / name / DETECTIONS_FILE)
                ]
                hits.append(whole_slides.match_detections(np.array(rows, float), labels, slide.box, level0))
    if failures or not counts:
        return {}
    scores = {
        "format_version": 1,
        "slides": len(counts),
        "dice_by_slide": spread(overlap.dice(np.array(counts))[:, 1:]),
        "pooled_dice": number(overlap.foreground_dice(np.sum(counts, axis=0))),
    }
    if diagnoses:
        sensitivities = whole_slides.froc_sensitivities(hits)
        scores["camelyon16"] = {
            "slide_auc": whole_slides.area_under_curve(*zip(*diagnoses, strict=True)),
            "froc": float(np.mean(sensitivities)) if sensitivities else None,
            "sensitivity_at": dict(zip(map(str, whole_slides.FALSE_POSITIVE_RATES), sensitivities or (), strict=False)),
            "excluded_from_froc": excluded,
        }
    return scores
