"""The rows of a cohort's tables: by slide, by region, by patient, and against the annotations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnunet_ext.errors import some_of
from nnunet_ext.evaluation.agreement import agreement
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.results.interpreting import Interpretation, ratios_of
from nnunet_ext.storage.files import flattened

Row = dict[str, Any]
NOT_SCORED = "not scored"
# Why a slide is left out of the pooled scores.
TRAINING_SLIDE, TRAINING_PATIENT, DRAFTED = "training slide", "training patient", "drafted"
_IF_BY_CHANCE = "If names agree by chance, give --distinct-patients."
_WHY_LEFT_OUT = {
    TRAINING_SLIDE: "the model was trained on them. `report --slides` scores each with a fold that was not. "
    + _IF_BY_CHANCE,
    TRAINING_PATIENT: f"the model was trained on their patients. {_IF_BY_CHANCE}",
    DRAFTED: "they have no tissue that was labelled without a model's help.",
}
_BED_AREAS = ("area_mm2", "tumour_mm2", "stroma_mm2")
_CLASS_COLUMNS = ("area_mm2", "share_of_tissue", "lesions", "largest_long_axis_mm", "longest_axis_mm")


@dataclass(frozen=True)
class CohortTables:
    """`slides` are summaries by name, and `patient_of` is empty unless the user named patients."""

    slides: Mapping[str, Summary]
    patient_of: Mapping[str, str]
    interpretation: Interpretation

    def by_slide(self) -> Iterator[Row]:
        for name, summary in self.slides.items():
            row = {"slide": name, "tissue_area_mm2": summary["tissue_area_mm2"], **self._patient_cell(name)}
            classes = {
                each: {key: measures.get(key) for key in _CLASS_COLUMNS}
                for each, measures in summary["classes"].items()
            }
            row |= {key.replace(".", "_"): value for key, value in flattened(classes).items()}
            row |= summary["ratios"] | _bed_cells(summary["tumour_bed"]) | summary["lymph_node"]
            if scores := summary.get("scores"):
                row["dice"] = _or_absent(scores["dice"])
                row |= {f"dice_{each}": class_dice(scores, each) for each in classes}
                row["left_out"] = scores.get("left_out", "")
            if summary.get("fold_disagreement") is not None:
                row["fold_disagreement"] = summary["fold_disagreement"]
            if warnings := warnings_of(summary):
                row["warning"] = " ".join(warnings)
            yield row | {"flags": " ".join(summary["flags"]), "path": summary["slide"]["path"]}

    def by_region(self) -> Iterator[Row]:
        for slide, summary in self.slides.items():
            for name, region in summary.get("regions", {}).items():
                place = {"slide": slide, "region": name, **self._patient_cell(slide), "region_class": region["class"]}
                place |= {"region_area_mm2": region["area_mm2"], "tissue_area_mm2": region["tissue_area_mm2"]}
                for row in self._class_rows(region["classes"], region["tissue_area_mm2"]):
                    yield place | row | {"flags": " ".join(summary["flags"])}

    def by_patient(self) -> Iterator[Row]:
        """From summed areas, so that a large slide counts for more than a small one."""
        for patient, slides in self._grouped(self.patient_of, self.slides).items():
            tissue_area = sum(slide["tissue_area_mm2"] for slide in slides)
            classes = {name: _summed_class(slides, name, tissue_area) for name in slides[0]["classes"]}
            beds = [slide["tumour_bed"] for slide in slides if slide["tumour_bed"]]
            for row in self._class_rows(classes, tissue_area):
                row = {"patient": patient, "slides": len(slides), "tissue_area_mm2": tissue_area} | row
                row |= _bed_cells(_summed_bed(beds))
                if scored := _pooled(slides, row["class"]):
                    areas = _summed_areas(scored, row["class"])
                    row |= {
                        "scored_slides": len(scored),
                        "annotated_area_mm2": areas["annotated"],
                        "dice": _dice(areas),
                    }
                yield row | {"flagged_slides": sum(bool(warnings_of(slide)) for slide in slides)}

    def against_annotations(self, names: Sequence[str]) -> Iterator[Row]:
        """A row for each class of each of these slides, and of their patients. Areas are of what was scored."""
        slides = {name: self.slides[name] for name in names}
        for unit, group_of in (("slide", {name: name for name in slides}), ("patient", self.patient_of)):
            for group, members in self._grouped(group_of, slides).items():
                for name in (name for name in members[0]["classes"] if _pooled(members, name)):
                    areas = _summed_areas(_pooled(members, name), name)
                    sizes = {"predicted_area_mm2": areas["predicted"], "annotated_area_mm2": areas["annotated"]}
                    yield {"unit": unit, "name": group, "class": name, **sizes, "dice": _dice(areas)}

    def _patient_cell(self, slide: str) -> Row:
        return {"patient": self.patient_of[slide]} if self.patient_of else {}

    def _class_rows(self, classes: Mapping[str, Summary], tissue_area: float) -> Iterator[Row]:
        shared = self.interpretation.ratios(classes) | self.interpretation.node(classes, tissue_area)
        for name, measures in classes.items():
            yield {
                "class": name,
                "area_mm2": measures["area_mm2"],
                "share_of_tissue": measures["share_of_tissue"],
                "objects": measures["lesions"],
                "longest_axis_mm": measures.get("longest_axis_mm"),
                **shared,
            }

    @staticmethod
    def _grouped(group_of: Mapping[str, str], slides: Mapping[str, Summary]) -> dict[str, list[Summary]]:
        groups = defaultdict(list)
        for name in sorted(slides.keys() & group_of.keys()):
            groups[group_of[name]].append(slides[name])
        return dict(sorted(groups.items()))


def warnings_of(summary: Summary) -> list[str]:
    return [*summary["warnings"], *summary.get("flags", {}).values()]


def about_scores(slides: Mapping[str, Summary]) -> list[str]:
    """Warnings of what the slides' pooled scores leave out, or could not check."""
    scores = {name: summary["scores"] for name, summary in slides.items() if "scores" in summary}
    warnings = []
    for kind, reason in _WHY_LEFT_OUT.items():
        if names := [name for name, own in scores.items() if own.get("left_out") == kind]:
            warnings.append(
                f"{len(names)} slides are left out of every pooled score ({some_of(names)}), since {reason}"
            )
    if unscored := sorted({name for own in scores.values() for name in own.get("unscored", ())}):
        warnings.append(f"No file annotates {some_of(unscored)}, so that is not scored.")
    if not all(own.get("is_training_known") for own in scores.values()):
        warnings.append(
            "The model does not record what it was trained on, so these scores may include training slides."
        )
    return warnings


def class_dice(scores: Summary, name: str) -> float | str:
    return NOT_SCORED if name in scores.get("unscored", ()) else _or_absent(scores["dice_by_class"][name])


def paired_areas(rows: Sequence[Row]) -> dict[str, dict[str, tuple[list[float], list[float]]]]:
    """The predicted and the annotated areas in `against_annotations`, by unit and class."""
    pairs: dict[str, dict[str, tuple[list[float], list[float]]]] = {}
    for row in rows:
        predicted, annotated = pairs.setdefault(row["unit"], {}).setdefault(row["class"], ([], []))
        predicted.append(row["predicted_area_mm2"])
        annotated.append(row["annotated_area_mm2"])
    return pairs


def agreement_figures(rows: Sequence[Row]) -> Summary:
    return {
        unit: {name: agreement(*areas) for name, areas in by_class.items()}
        for unit, by_class in paired_areas(rows).items()
    }


def _or_absent(dice: float | None) -> float | str:
    return "absent" if dice is None else dice


def _dice(areas: Summary) -> float | str:
    total = areas["predicted"] + areas["annotated"]
    return _or_absent(2 * areas["both"] / total if total else None)


def _pooled(slides: Sequence[Summary], name: str) -> list[Summary]:
    """Those whose scores of a class may be summed. Releases up to 0.2.0 did not look for training slides."""
    unseen = (slide for slide in slides if slide.get("scores", {}).get("left_out") == "")
    return [slide for slide in unseen if name in slide["scores"]["areas_mm2"]]


def _summed_areas(slides: Sequence[Summary], name: str) -> Summary:
    areas = [slide["scores"]["areas_mm2"][name] for slide in slides]
    return {key: sum(each[key] for each in areas) for key in areas[0]}


def _summed_class(slides: Sequence[Summary], name: str, tissue_area: float) -> Summary:
    parts = [slide["classes"][name] for slide in slides]
    on_tissue = sum((slide["classes"][name]["share_of_tissue"] or 0) * slide["tissue_area_mm2"] for slide in slides)
    summed = {key: sum(part[key] for part in parts) for key in ("area_mm2", "lesions")}
    if all("longest_axis_mm" in part for part in parts):
        summed["longest_axis_mm"] = max(part["longest_axis_mm"] or 0 for part in parts) or None
    return summed | {"share_of_tissue": on_tissue / tissue_area if tissue_area else None}


def _summed_bed(beds: Sequence[Summary]) -> Summary:
    if not beds:
        return {}
    summed = {key: sum(bed[key] for bed in beds) for key in _BED_AREAS}
    sources = " and ".join(sorted({bed["source"] for bed in beds}))
    return summed | {"source": sources, "ratios": ratios_of(summed["tumour_mm2"], summed["stroma_mm2"])}


def _bed_cells(bed: Summary) -> Row:
    cells = {key: bed[key] for key in ("source", *_BED_AREAS)} | bed["ratios"] if bed else {}
    return {f"bed_{key}": value for key, value in cells.items()}
