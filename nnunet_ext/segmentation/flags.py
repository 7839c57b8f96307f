"""The reasons to doubt a slide's result. Each is a word, and sentences that say how far off it is and what to do."""

from collections.abc import Iterator

from nnunet_ext.errors import some_of
from nnunet_ext.segmentation.familiarity import Familiarity
from nnunet_ext.segmentation.summary import SlideSummary
from nnunet_ext.segmentation.tissue_map import ink_flag
from nnunet_ext.slides.appearance import Departure, UsualAppearance, decimals_apart

_MAX_DISAGREEMENT = 0.25
_MAX_ENLARGEMENT = 1.5
_MIN_FAR_WINDOWS, _MIN_FAR_SHARE = 3, 0.15
_USUAL = "tissue of the same kind from new patients stays under 1"
_TEACH = "annotate some tissue like it and fine-tune with `run --from`"


def flags_of(summary: SlideSummary, usual: UsualAppearance | None) -> dict[str, str]:
    """A slide's flags. `usual` is how the model's training images look, if that is known."""
    flags = ink_flag(summary) | (summary.colour_profile.flags if summary.colour_profile else {})
    if summary.familiarity:
        flags |= dict(_by_features(summary, summary.familiarity))
    if usual and summary.appearance:
        departures = usual.departures(summary.appearance)
        if summary.familiarity:
            departures = _adding_to_features(departures, is_unfamiliar="unfamiliar" in flags)
        for kind in dict.fromkeys(departure.kind for departure in departures):
            findings = [departure.finding for departure in departures if departure.kind == kind]
            flags[kind] = " ".join([*findings, _advice(kind, summary)])
    elif usual and summary.made_by != "0.1.0" and summary.tissue_area_mm2:
        flags["stain"] = (
            "It shows almost no stain: under a fifth of each sampled patch has any. "
            "Check that it is H&E and not faded, and do not use its figures before you have looked at its outlines."
        )
    scanned, needed = max(summary.slide.mpp), max(summary.settings.model_mpp)
    if scanned > _MAX_ENLARGEMENT * needed:
        coarse = (
            f"It was scanned at {scanned:.3g} um/px, {scanned / needed:.1f} times as coarsely as the {needed:.3g} "
            "um/px at which the model learnt. Scan it more finely or, if its file states a wrong resolution, give "
            "--override-mpp."
        )
        flags["resolution"] = f"{coarse} {flags.get('resolution', '')}".strip()
    if (disagreement := summary.fold_disagreement or 0) > _MAX_DISAGREEMENT:
        decimals = decimals_apart(100 * disagreement, 100 * _MAX_DISAGREEMENT, 0)
        flags["disagreement"] = (
            f"The model's folds disagree on {disagreement:.{decimals}%} of what they mark, and the limit is "
            f"{_MAX_DISAGREEMENT:.0%}. See where with --disagreement. If the outlines are wrong there, {_TEACH}."
        )
    return flags


def _by_features(summary: SlideSummary, found: Familiarity) -> Iterator[tuple[str, str]]:
    larger = max(found.magnification, 1 / found.magnification)
    is_misscaled = larger > found.magnification_limit
    if is_misscaled:
        mpp, how = max(summary.slide.mpp), "enlarged" if found.magnification > 1 else "shrunk"
        style = f".{decimals_apart(larger, found.magnification_limit, 1)}f"
        yield (
            "resolution",
            f"Beside the training images, its tissue looks {how} by a factor of about {larger:{style}}, and the limit "
            f"is {found.magnification_limit:{style}}. It was read at {mpp:.3g} um/px and looks like "
            f"{mpp / found.magnification:.2g} um/px. Other tissue can mislead this estimate, so look up the scanner's "
            "true resolution. If that differs, give it with --override-mpp.",
        )
    if found.distance > 1:
        first = "Check its resolution first, and then" if is_misscaled else "Check"
        yield (
            "unfamiliar",
            f"To the network it is unlike the training images: its unfamiliarity is {_over_one(found.distance)}, and "
            f"{_USUAL}. {first} that it is the organ and stain that the model is for, and look at its outlines. "
            f"If they are wrong, {_TEACH}.",
        )
    elif parts := _unfamiliar_parts(summary, found):
        advice = f"Look at the outlines there. If they are wrong, leave that tissue out with --regions, or {_TEACH}."
        yield "partly_unfamiliar", f"{parts} {advice}"


def _over_one(distance: float) -> str:
    return f"{distance:.{decimals_apart(distance, 1, 2)}f}"


def _unfamiliar_parts(summary: SlideSummary, found: Familiarity) -> str | None:
    far = sorted((name for name, distance in found.regions.items() if distance > 1), key=lambda n: -found.regions[n])
    if far:
        names = some_of([f"{name} ({_over_one(found.regions[name])})" for name in far])
        return (
            f"To the network, {len(far)} of its {len(summary.regions)} regions {'is' if len(far) == 1 else 'are'} "
            f"unlike the training images: {names}. That figure is the unfamiliarity, and {_USUAL}."
        )
    if found.far_windows >= max(_MIN_FAR_WINDOWS, _MIN_FAR_SHARE * found.windows):
        x, y = (place - origin for place, origin in zip(found.farthest, summary.slide.origin, strict=True))
        return (
            f"To the network, {found.far_windows / found.windows:.0%} of its tissue is unlike the training images, "
            f"most of all around pixel x {x}, y {y}."
        )
    return None


def _adding_to_features(departures: list[Departure], is_unfamiliar: bool) -> list[Departure]:
    """Stain only explains why a slide is unfamiliar. Blur always counts, since some encoders' features overlook it."""
    return [
        departure
        for departure in departures
        if (departure.kind == "stain" and is_unfamiliar) or (departure.kind == "sharpness" and departure.factor < 1)
    ]


def _advice(kind: str, summary: SlideSummary) -> str:
    if kind == "stain":
        return f"If its outlines are wrong, stain it again, or {_TEACH}."
    if kind == "sharpness":
        return "Check its focus and its compression at full zoom, and scan it again if either is poor."
    return f"Check that it was scanned at {max(summary.slide.mpp):.3g} um/px. If not, give --override-mpp."
