"""The cases on which each model does worst. A mean over the models, or over the cases, would hide them."""

from dataclasses import dataclass

import numpy as np

from nnunet_ext.comparison.scored_models import Comparison, Entry
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.pages.tables import Table, figure

WORST_CASES = 3


@dataclass(frozen=True)
class FalsePositive:
    """A case in which a class was predicted where it is not. `extent` says how much, and of which class."""

    case: str
    extent: str


@dataclass(frozen=True)
class WorstCases:
    """One model's worst cases. `lowest` has the Dice of some cases with foreground, from the lowest.

    `zeros` counts the cases with a Dice of 0. The `false_alarm` is the worst false positive without any foreground.
    """

    lowest: dict[str, float]
    zeros: int
    false_positive: FalsePositive | None
    false_alarm: FalsePositive | None


def worst_cases(entry: Entry, rules: Rules) -> WorstCases:
    """Ranks the cases by the model's own scores. Of cases with equal Dice, the one that misses most is the worse."""
    cases, counts = entry.scores.references, entry.scores.counts
    dice, has_foreground = overlap.foreground_dice(counts), overlap.has_foreground(counts)
    pixel_areas = [
        case.resolution.x * case.resolution.y if rules.in_micrometres and case.resolution else 1 for case in cases
    ]
    areas = counts[:, 1:] * np.reshape(pixel_areas, (-1, 1, 1))
    order = np.lexsort([-areas[..., overlap.MISSES].sum(1), dice])

    def largest(false_areas: overlap.Floats) -> FalsePositive | None:
        if not false_areas.any():
            return None
        row, column = np.unravel_index(false_areas.argmax(), false_areas.shape)
        area, unit = false_areas[row, column], "µm²" if rules.in_micrometres else "px"
        return FalsePositive(cases[row].name, f"{figure(area, ',.0f')} {unit} of {rules.class_names[column + 1]}")

    false_areas = areas[..., overlap.FALSE_POSITIVES]
    return WorstCases(
        {cases[row].name: float(dice[row]) for row in order[has_foreground[order]][:WORST_CASES]},
        int(np.count_nonzero(dice == 0)),
        largest(false_areas),
        largest(false_areas * ~has_foreground[:, None]),
    )


def worst_case_table(comparison: Comparison) -> Table:
    """A row for each model, with its lowest Dice and its worst false positive."""
    rows, unit = [], comparison.unit
    for entry in comparison.entries:
        worst = worst_cases(entry, comparison.rules)
        lowest = [f"{figure(dice)} in {case}" for case, dice in worst.lowest.items()]
        lowest += [""] * (WORST_CASES - len(lowest))
        false = f"{worst.false_positive.extent} in {worst.false_positive.case}" if worst.false_positive else "none"
        rows.append([entry.name, f"{worst.zeros:,} of {len(entry.scores.references):,}", *lowest, false])
    return Table(
        f"Worst {unit}s",
        f"The lowest Dice is among the {unit}s with foreground. One without any has a Dice of 0 if anything is "
        f"predicted there. The worst false positive is the most area that was wrongly given one class in one {unit}.",
        ["Model", "Dice of 0", "Lowest Dice", "Second lowest", "Third lowest", "Worst false positive"],
        rows,
    )
