"""What follows from a slide's result with no new prediction: ratios, the node's category, and reasons to doubt it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_ext.errors import UserError, some_of
from nnunet_ext.evaluation.overlap import ratio
from nnunet_ext.evaluation.summary import number
from nnunet_ext.segmentation.summary import ClassMeasures, SlideSummary
from nnunet_ext.slides.appearance import UsualAppearance
from nnunet_ext.storage.names import class_key

STROMA_SHARE = "stroma_share_of_tumour_and_stroma"
RATIOS = ("tumour_to_stroma", "tumour_share_of_tumour_and_stroma", STROMA_SHARE)
NODE_CATEGORIES = ("negative", "isolated tumour cells", "micrometastasis", "macrometastasis")
# The long axis in millimetres that a deposit must exceed for each category but the first.
_MIN_DEPOSITS = (0.0, 0.2, 2.0)
_MAX_DISAGREEMENT = 0.25
_MAX_ENLARGEMENT = 1.5


@dataclass(frozen=True)
class Interpretation:
    """`tumour` and `stroma` are names of the model's classes, and `usual` is how its training images look."""

    tumour: tuple[str, ...] = ()
    stroma: tuple[str, ...] = ()
    lymph_nodes: bool = False
    usual: UsualAppearance | None = None

    @classmethod
    def as_asked(
        cls,
        classes: Sequence[str],
        tumour: Sequence[str],
        stroma: Sequence[str],
        lymph_nodes: bool,
        usual: UsualAppearance | None,
    ) -> "Interpretation":
        """Classes that are called tumour and stroma need not be named, nor need a lymph node model's only one."""
        named = {"tumour": _among(classes, tumour, "--tumour"), "stroma": _among(classes, stroma, "--stroma")}
        if both := set(named["tumour"]) & set(named["stroma"]):
            raise UserError(f"--tumour and --stroma both name {some_of(both)}. Keep it in one.")
        free = [name for name in classes if name not in named["tumour"] + named["stroma"]]
        tumours, stromas = (
            own or tuple(name for name in free if class_key(name) == class_key(role)) for role, own in named.items()
        )
        if lymph_nodes and len(classes) == 1 and not stroma:
            tumours = tuple(classes)
        if not tumours and (lymph_nodes or stroma):
            raise UserError(f"Say which classes are tumour, with --tumour. The model has {some_of(classes)}.")
        if tumour and not stromas and not lymph_nodes:
            raise UserError(f"Add --stroma for the ratio, or --lymph-nodes. The model has {some_of(classes)}.")
        return cls(tumours, stromas, lymph_nodes, usual)

    @property
    def has_ratios(self) -> bool:
        return bool(self.tumour and self.stroma)

    @property
    def roles(self) -> dict[str, list[str]]:
        """The classes of the ratios, which are none without both kinds."""
        return {"tumour": list(self.tumour), "stroma": list(self.stroma)} if self.has_ratios else {}

    def ratios(self, classes: Mapping[str, ClassMeasures]) -> dict[str, float | None]:
        if not self.has_ratios:
            return {}
        return plain_ratios(*(sum(classes[name].area_mm2 for name in role) for role in self.roles.values()))

    def node(self, summary: SlideSummary) -> dict[str, float | str]:
        """Nothing where no tissue was found, which is not a negative node, or where no long axes were kept."""
        tumours = [summary.classes[name] for name in self.tumour]
        is_measured = summary.tissue_area_mm2 and all(each.longest_axis_mm or not each.area_mm2 for each in tumours)
        if not self.lymph_nodes or not is_measured:
            return {}
        deposit = max(each.longest_axis_mm or 0.0 for each in tumours)
        return {"largest_deposit_mm": deposit, "node_category": node_category(deposit)}

    def flags(self, summary: SlideSummary) -> dict[str, str]:
        flags = {}
        if self.usual and summary.appearance:
            for kind, how in self.usual.departures(summary.appearance).items():
                flags[kind] = f"Beside the training images it is {how}."
        elif self.usual and summary.made_by != "0.1.0" and summary.tissue_area_mm2:
            flags["stain"] = "It shows almost no stain."
        scanned, needed = max(summary.slide.mpp), max(summary.settings.model_mpp)
        if scanned > _MAX_ENLARGEMENT * needed:
            flags["resolution"] = f"It was scanned at {scanned:.3g} um/px, and the model learnt at {needed:.3g}."
        if (disagreement := summary.fold_disagreement or 0) > _MAX_DISAGREEMENT:
            flags["disagreement"] = f"The model's folds disagree on {disagreement:.0%} of what they mark."
        return flags


def ratios_of(tumour: Any, stroma: Any) -> dict[str, Any]:
    """Of two areas, or of two columns of them. A ratio to nothing is NaN."""
    both = tumour + stroma
    return dict(zip(RATIOS, (ratio(tumour, stroma), ratio(tumour, both), ratio(stroma, both)), strict=True))


def plain_ratios(tumour: float, stroma: float) -> dict[str, float | None]:
    """As `ratios_of`, for a JSON file."""
    return {key: number(value) for key, value in ratios_of(np.float64(tumour), np.float64(stroma)).items()}


def node_category(deposit_mm: float) -> str:
    """Nothing for a deposit of unknown length."""
    return "" if np.isnan(deposit_mm) else NODE_CATEGORIES[sum(deposit_mm > least for least in _MIN_DEPOSITS)]


def _among(classes: Sequence[str], asked: Sequence[str], option: str) -> tuple[str, ...]:
    if unknown := [name for name in asked if class_key(name) not in map(class_key, classes)]:
        raise UserError(f"{option} {unknown[0]} is no class of the model. It has {some_of(classes)}.")
    return tuple(name for name in classes if class_key(name) in map(class_key, asked))
