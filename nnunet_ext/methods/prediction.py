"""Describes how a model's output becomes a mask: its windows, and its clean-up."""

from collections.abc import Sequence

from nnunet_ext.methods.wording import listed, pixels
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup, has_types


def about_windows(patch_size: Sequence[int], overlap: float, mirror: bool) -> str:
    """A sentence on the sliding window."""
    overlapping = f"overlapped by {100 * overlap:g}%" if overlap else "did not overlap"
    mirrored = "averaged over their mirror images" if mirror else "not mirrored"
    return f"The network predicted windows of {pixels(patch_size)}, which {overlapping} and were {mirrored}."


def about_cleanup(cleanup: Cleanup, has_borders: bool) -> list[str]:
    """Sentences on the steps from labels to objects, with each class's settings."""
    sentences = ["Touching objects were split along the predicted borders."] if has_borders else []
    if has_types(cleanup, has_borders):
        sentences.append("Each object took the class of most of its pixels.")
    if cleanup.is_off:
        return [*sentences, "The most probable label won, no object was dropped and no hole was filled."]
    unit = "µm²" if cleanup.unit == "um2" else "pixels"
    classes_by_steps: dict[str, list[str]] = {}
    for name, settings in cleanup.classes.items():
        classes_by_steps.setdefault(_steps(settings, unit), []).append(name)
    return [*sentences, *(f"For {listed(names)}, {steps}." for steps, names in classes_by_steps.items())]


def _steps(settings: ClassCleanup, unit: str) -> str:
    min_size, max_hole = (f"{float(f'{area:.4g}'):,.10g} {unit}" for area in (settings.min_size, settings.max_hole))
    return listed(
        [
            f"a pixel needed a probability of {settings.threshold:g} against background",
            f"objects under {min_size} were dropped" if settings.min_size else "no object was dropped",
            f"holes of up to {max_hole} were filled" if settings.max_hole else "no hole was filled",
        ]
    )
