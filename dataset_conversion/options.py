"""The cohorts that can be converted. The command line lists them without importing their converters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CohortKind:
    """`dataset_name` is its dataset's default name. `protocols` are the papers that say how to cut and split it."""

    dataset_name: str
    summary: str
    protocols: tuple[str, ...] = ()


SLIDE_COHORTS = {
    "slides": CohortKind(
        "Slides", "Your own slides with ASAP, ImageScope, QuPath, HALO, NDPA or mask annotations.", ("dino",)
    ),
    "camelyon16": CohortKind("Camelyon16", "Camelyon16, with its official test set, at 0.97 um/px.", ("htnet", "dino")),
    "chtn": CohortKind("CHTN", "CHTN slides at 0.5 um/px, or patches already cut.", ("dino",)),
    "osu": CohortKind("OSU", "OSU slides at 0.25 um/px, or patches already cut.", ("dino",)),
    "tiger": CohortKind("TIGER", "TIGER WSIBULK at 0.5 um/px. Give --test-only for an external test set.", ("dino",)),
    "monuseg": CohortKind("MoNuSeg", "MoNuSeg's nuclei, at the images' own resolution."),
}
COHORTS = {
    "patches": CohortKind("Patches", "Images in SRC/images with masks of the same name in SRC/masks."),
    "ebhi": CohortKind("EBHI", "EBHI-Seg's epithelium, in all six diagnoses, with folds by case."),
    "glas": CohortKind("GlaS", "The GlaS release, or any of its three parts, with folds by patient.", ("htnet",)),
    **SLIDE_COHORTS,
}
