"""`agreement.csv` and `scores.json`: a cohort against its annotations, in the figures that a paper reports."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nnunet_ext.evaluation import camelyon16 as challenge
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.ranking import area_under_curve
from nnunet_ext.evaluation.summary import Summary, number, spread
from nnunet_ext.segmentation.cohort_tables import SCORED_LENGTHS, SCORED_SUMS, CohortTables, dice_of
from nnunet_ext.segmentation.compartment_tables import if_all_known
from nnunet_ext.segmentation.interpretation import NODE_CATEGORIES, STROMA_SHARE, node_category
from nnunet_ext.segmentation.summary import Scores

SIDES = ("predicted", "annotated")
_STROMA_CUT = 0.5
Pair = tuple[list[float], list[float]]


@dataclass(frozen=True)
class CohortScores:
    """A cohort's agreement with its annotations, over the slides whose scores may be pooled."""

    cohort: CohortTables

    @cached_property
    def _pooled(self) -> dict[str, Scores]:
        return {name: scores for name, scores in self.cohort.scores.items() if not scores.left_out}

    @property
    def exist(self) -> bool:
        """Whether there are pooled scores. There are none while a slide lacks its own, since they would mislead."""
        return bool(self._pooled) and not any(entry.error for entry in self.cohort.record.slides)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each class of each slide, and of each patient."""
        rows = self.cohort.of_slides[self.cohort.of_slides["both_mm2"].notna()]
        # An array is scored as a whole, and so for none of its patients.
        units = {"slide": rows, "patient": rows[rows["patient"] != ""]}
        return pd.concat([self._rows_by(unit, own) for unit, own in units.items() if len(own)], ignore_index=True)

    def _rows_by(self, unit: str, rows: pd.DataFrame) -> pd.DataFrame:
        groups, meaning = rows.groupby([unit, "class"], sort=False), self.cohort.interpretation
        sums = if_all_known(groups, SCORED_SUMS, "sum").join(if_all_known(groups, SCORED_LENGTHS, "max"))
        sums = sums.assign(slides=groups.size()).reset_index().sort_values(unit, kind="stable")
        tissue = sums["scored_tissue_mm2"].where(sums["scored_tissue_mm2"] > 0)
        table = {"unit": unit, "name": sums[unit], "class": sums["class"]}
        table |= {f"{side}_area_mm2": sums[f"{side}_area_mm2"] for side in SIDES}
        table |= {"dice": dice_of(sums), "slides": sums["slides"]}
        table |= {f"{side}_share": sums[f"{side}_area_mm2"] / tissue for side in SIDES}
        table |= {f"{side}_objects": sums[f"{side}_objects"].astype("Int64") for side in SIDES}
        if meaning.has_ratios:
            for side in SIDES:
                ratios = meaning.ratios_by(sums, [unit], f"{side}_area_mm2")
                table[f"{side}_stroma_share"] = ratios[STROMA_SHARE]
        if meaning.lymph_nodes:
            for side in SIDES:
                deposit = meaning.deposit_by(sums, [unit], f"{side}_longest_mm").where(tissue.notna())
                table[f"{side}_node_category"] = deposit.map(node_category)
        return pd.DataFrame(table)

    def areas(self, unit: str) -> dict[str, Pair]:
        """Each class's predicted and annotated areas. A patient's are a slide's on average."""
        by_class = self.table[self.table["unit"] == unit].groupby("class", sort=False)
        return {str(name): _pair(rows, "area_mm2", per_slide=True) for name, rows in by_class}

    def figures(self) -> Summary:
        """The content of `scores.json`."""
        # It brings SciPy's statistics and scikit-learn, which a run without annotations is spared.
        from nnunet_ext.evaluation.agreement import agreement, kappa

        counts = np.array([counts_of(scores, self.cohort.card.class_names) for scores in self._pooled.values()])
        figures: Summary = {
            "format_version": 2,
            "slides": len(counts),
            "dice_by_slide": spread(overlap.dice(counts)[:, 1:]),
            "pooled_dice": number(overlap.foreground_dice(counts.sum(0))),
            "intervals": self._intervals(counts),
            "left_out": {name: scores.left_out for name, scores in self.cohort.scores.items() if scores.left_out},
            "agreement": {},
            "stroma_agreement": {},
            "node_agreement": {},
        }
        for unit, rows in self.table.groupby("unit", sort=False):
            by_class = rows.groupby("class", sort=False)
            figures["agreement"][unit] = {name: _class_agreement(own) for name, own in by_class}
            rows = rows.drop_duplicates("name")
            if self.cohort.interpretation.has_ratios:
                shares = _pair(rows, "stroma_share")
                predicted, annotated = ([int(share > _STROMA_CUT) for share in side] for side in shares)
                figures["stroma_agreement"][unit] = agreement(*shares) | {"kappa": kappa(predicted, annotated)}
            if self.cohort.interpretation.lymph_nodes:
                pairs = rows[[f"{side}_node_category" for side in SIDES]].replace("", np.nan).dropna()
                predicted, annotated = (list(map(NODE_CATEGORIES.index, pairs[side])) for side in pairs)
                figures["node_agreement"][unit] = {
                    "n": len(pairs),
                    "kappa": kappa(predicted, annotated),
                    "weighted_kappa": kappa(predicted, annotated, ranks=len(NODE_CATEGORIES)),
                }
        if self.cohort.record.tables.camelyon16:
            figures["camelyon16"] = self._challenge_figures()
        return figures

    def _intervals(self, counts: overlap.Counts) -> Summary:
        """Of the two Dice figures, from resampling patients. A slide without one stands for itself."""
        from nnunet_ext.evaluation.bootstrap import dice_intervals

        patients = {entry.name: entry.patient for entry in self.cohort.record.slides}
        groups = [f"patient {patients[name]}" if patients[name] else f"slide {name}" for name in self._pooled]
        found = dice_intervals(groups, counts)
        has_patients = all(patients[name] for name in self._pooled)
        grouping = {"groups": len(set(groups)), "grouped_by": "patient" if has_patients else "slide"}
        return {"dice_by_slide": found["per_case_dice"], "pooled_dice": found["pooled_dice"]} | grouping

    def _challenge_figures(self) -> Summary:
        hits = {name: scores.hits for name, scores in self._pooled.items() if scores.hits}
        sensitivities = challenge.froc_sensitivities(list(hits.values()))
        peaks = [self.cohort.summaries[name].peak_probability for name in self._pooled]
        return {
            "slide_auc": area_under_curve(peaks, [scores.has_lesions for scores in self._pooled.values()]),
            "froc": float(np.mean(sensitivities)) if sensitivities else None,
            "sensitivity_at": dict(zip(map(str, challenge.FALSE_POSITIVE_RATES), sensitivities or (), strict=False)),
            "lesions": sum(len(slide_hits.lesions) for slide_hits in hits.values()),
            "excluded_from_froc": sorted(self.cohort.summaries.keys() - hits.keys()),
        }


def counts_of(scores: Scores, classes: list[str]) -> overlap.Counts:
    """Hits, false positives and misses in square millimetres, with an empty row for background and unscored classes."""
    counts = np.zeros((1 + len(classes), 3))
    for name, areas in scores.areas_mm2.items():
        counts[1 + classes.index(name)] = areas.both, areas.predicted - areas.both, areas.annotated - areas.both
    return counts


def _pair(rows: pd.DataFrame, figure: str, per_slide: bool = False) -> Pair:
    """The predicted and the annotated values, where both are known."""
    values = rows[[f"{side}_{figure}" for side in SIDES]].astype(float)
    predicted, annotated = (values.div(rows["slides"], axis=0) if per_slide else values).dropna().to_numpy().T.tolist()
    return predicted, annotated


def _class_agreement(rows: pd.DataFrame) -> Summary:
    """Sums would agree merely because some patients have more slides, so areas and counts are those of one slide."""
    from nnunet_ext.evaluation.agreement import agreement

    others = {"share": _pair(rows, "share"), "objects": _pair(rows, "objects", per_slide=True)}
    return agreement(*_pair(rows, "area_mm2", per_slide=True)) | {key: agreement(*pair) for key, pair in others.items()}
