"""Folds that keep each group of cases together and share out cases and foreground evenly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import UserError, some_of

FOLD_COUNT = 5
# The search is greedy, so small cohorts are tried in many orders. Large ones balance at the first try.
_PLACEMENT_BUDGET = 5000


@dataclass(frozen=True)
class Member:
    """A case as the splitter sees it. Only `scored` cases are put in validation lists."""

    case: str
    group: str
    foreground: Sequence[float]
    scored: bool = True


class Fold(TypedDict):
    """The names of one fold's cases, as in nnU-Net's `splits_final.json`."""

    train: list[str]
    val: list[str]


def partition(members: Sequence[Member], shares: Sequence[float], seed: int, unit: str) -> dict[str, int]:
    """Gives each group to one part, so that the parts hold about `shares` of the cases and of each class.

    Every part gets a scored case. `unit` is what a group is, in the plural, for messages.
    """
    groups = sorted({member.group for member in members})
    row_of = {group: row for row, group in enumerate(groups)}
    loads = np.zeros((len(groups), 1 + max((len(member.foreground) for member in members), default=0)))
    for member in members:
        if member.scored:
            loads[row_of[member.group]] += (1, *member.foreground)
    scored_groups = int(np.count_nonzero(loads[:, 0]))
    if scored_groups < len(shares):
        raise UserError(
            f"The split needs at least {len(shares)} {unit} with cases to score, and there are {scored_groups}. "
            f"Add more {unit}, or check how cases are grouped."
        )
    loads /= np.maximum(loads.sum(axis=0), 1e-12)
    generator = np.random.default_rng(seed)
    targets = np.asarray(shares) / sum(shares)
    attempts = [_place(loads, targets, generator) for _ in range(1 + _PLACEMENT_BUDGET // len(groups) // 2)]
    _, parts = min(attempts, key=lambda attempt: attempt[0])
    return dict(zip(groups, parts, strict=True))


def _place(
    loads: NDArray[np.float64], targets: NDArray[np.float64], generator: np.random.Generator
) -> tuple[float, list[int]]:
    """Puts the groups, roughly largest first, where each adds least to the imbalance."""
    order = np.argsort(-loads.sum(axis=1) * generator.uniform(0.3, 1, len(loads)), kind="stable")
    held = np.zeros((len(targets), loads.shape[1]))
    parts = [0] * len(loads)
    scored_left = np.count_nonzero(loads[:, 0])
    for group in order:
        cost = (2 * held + loads[group]) @ loads[group] / targets
        empty = held[:, 0] == 0
        if empty.any() and scored_left <= empty.sum():
            cost[~empty] = np.inf
        parts[group] = int(cost.argmin())
        held[parts[group]] += loads[group]
        scored_left -= 1
    return float((held**2 / targets[:, None]).sum()), parts


def fold_of(members: Sequence[Member], validation_groups: set[str]) -> Fold:
    """The fold that holds out these groups."""
    return Fold(
        train=sorted(member.case for member in members if member.group not in validation_groups),
        val=sorted(member.case for member in members if member.group in validation_groups and member.scored),
    )


def cross_validation(members: Sequence[Member], seed: int, unit: str, count: int = FOLD_COUNT) -> list[Fold]:
    """Makes `count` balanced folds. A group with nothing to score is held out by none."""
    parts = partition(members, [1] * count, seed, unit)
    scored = {member.group for member in members if member.scored}
    return [fold_of(members, {group for group in scored if parts[group] == fold}) for fold in range(count)]


def about_lacking_classes(
    folds: Sequence[Fold], classes: Mapping[str, int], holds: Callable[[str, int], bool], are_scored: bool = True
) -> list[str]:
    """A warning for each class that some folds cannot learn or, if their own cases `are_scored`, cannot score.

    `holds` says whether a case has a label.
    """

    def without(label: int, side: Literal["train", "val"]) -> list[int]:
        return [number for number, fold in enumerate(folds) if not any(holds(case, label) for case in fold[side])]

    warnings = []
    for name, label in classes.items():
        if unlearnt := without(label, "train"):
            warnings.append(f"{_named(unlearnt)} cannot learn {name}: no training case has any.")
        if are_scored and (unscored := without(label, "val")):
            warnings.append(f"{_named(unscored)} cannot score {name}: no validation case has any.")
    return warnings


def about_gains(gains: Mapping[int, int]) -> str:
    """A note on how many new training tiles each fold gains."""
    return "New tiles to train on: " + ", ".join(f"{count} in fold {fold}" for fold, count in gains.items()) + "."


def _named(folds: list[int]) -> str:
    return f"Fold {folds[0]}" if len(folds) == 1 else f"Folds {some_of(folds)}"
