"""What follows from a slide's result with no new prediction: ratios, the node's category, and reasons to doubt it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.errors import UserError, some_of
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.results.result_folders import BED_FILE, SUMMARY_FILE
from nnunet_ext.results.stored import StoredResult
from nnunet_ext.results.tumour_bed import measure_bed
from nnunet_ext.slides.appearance import UsualAppearance
from nnunet_ext.storage.files import write_json
from nnunet_ext.storage.names import class_key

_MOST_DISAGREEMENT = 0.25
_MOST_ENLARGEMENT = 1.5
# By the long axis in millimetres that a deposit must exceed.
_NODE_CATEGORIES = {2.0: "macrometastasis", 0.2: "micrometastasis", 0.0: "isolated tumour cells"}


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

    def ratios(self, classes: Mapping[str, Summary]) -> Summary:
        if not self.has_ratios:
            return {}
        return ratios_of(*(sum(classes[name]["area_mm2"] for name in role) for role in (self.tumour, self.stroma)))

    def node(self, classes: Mapping[str, Summary], tissue_area: float) -> Summary:
        """Nothing where no tissue was found, which is not a negative node, or where no long axes were kept."""
        is_measured = tissue_area and all("longest_axis_mm" in classes[name] for name in self.tumour)
        if not self.lymph_nodes or not is_measured:
            return {}
        deposit = max(classes[name]["longest_axis_mm"] or 0 for name in self.tumour)
        category = next((name for least, name in _NODE_CATEGORIES.items() if deposit > least), "negative")
        return {"largest_deposit_mm": deposit, "node_category": category}

    def applied_to(self, folder: Path, summary: Summary) -> Summary:
        """The summary with its `ratios`, `tumour_bed`, `lymph_node` and `flags`, which is also saved."""
        roles = {"tumour": list(self.tumour), "stroma": list(self.stroma)}
        bed = summary.get("tumour_bed", {})
        if not self.has_ratios:
            bed = {}
            (folder / BED_FILE).unlink(missing_ok=True)
        elif bed.get("classes") != roles:
            labels = ([summary["model"]["labels"][name] for name in names] for names in roles.values())
            bed = measure_bed(StoredResult(folder, summary), *labels) | {"classes": roles}
            bed["ratios"] = ratios_of(bed["tumour_mm2"], bed["stroma_mm2"])
        interpreted = summary | {
            "ratios": self.ratios(summary["classes"]),
            "tumour_bed": bed,
            "lymph_node": self.node(summary["classes"], summary["tissue_area_mm2"]),
            "flags": self._flags(summary),
        }
        if interpreted != summary:
            write_json(folder / SUMMARY_FILE, interpreted)
        return interpreted

    def _flags(self, summary: Summary) -> dict[str, str]:
        flags = {}
        if self.usual and summary.get("appearance"):
            for kind, how in self.usual.departures(summary["appearance"]).items():
                flags[kind] = f"Beside the training images it is {how}."
        elif self.usual and "appearance" in summary and summary["tissue_area_mm2"]:
            flags["stain"] = "It shows almost no stain."
        scanned, needed = max(summary["slide"]["mpp"]), max(summary["settings"]["model_mpp"])
        if scanned > _MOST_ENLARGEMENT * needed:
            flags["resolution"] = f"It was scanned at {scanned:.3g} um/px, and the model learnt at {needed:.3g}."
        if (disagreement := summary.get("fold_disagreement") or 0) > _MOST_DISAGREEMENT:
            flags["disagreement"] = f"The model's folds disagree on {disagreement:.0%} of what they mark."
        return flags


def ratios_of(tumour: float, stroma: float) -> Summary:
    both = tumour + stroma
    return {
        "tumour_to_stroma": tumour / stroma if stroma else None,
        "tumour_share_of_tumour_and_stroma": tumour / both if both else None,
        "stroma_share_of_tumour_and_stroma": stroma / both if both else None,
    }


def _among(classes: Sequence[str], asked: Sequence[str], option: str) -> tuple[str, ...]:
    if unknown := [name for name in asked if class_key(name) not in map(class_key, classes)]:
        raise UserError(f"{option} {unknown[0]} is no class of the model. It has {some_of(classes)}.")
    return tuple(name for name in classes if class_key(name) in map(class_key, asked))
