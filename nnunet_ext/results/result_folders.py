"""Which folder of results belongs to which slide. A slide is known by its content, wherever it lies."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.files import digest_of
from nnunet_ext.storage.outputs import begins_with, json_signature

SUMMARY_FILE = "summary.json"
MASK_FILE = "mask.ome.tif"
OUTLINES_FILE = "outlines.geojson"
DETECTIONS_FILE = "detections.csv"
OBJECTS_FILE = "objects.csv"
PREVIEW_FILE = "preview.png"
PROBABILITIES_FILE = "probabilities.ome.tif"
DISAGREEMENT_FILE = "disagreement.ome.tif"
REGIONS_FILE = "regions.geojson"
BED_FILE = "tumour_bed.geojson"
REFERENCE_FILE = "reference.ome.tif"
COMPARISON_FILE = "comparison.png"
# Of the whole cohort, beside the slides' folders.
INDEX_FILE = "index.html"
TABLE_FILE = "summary.csv"
SCORES_FILE = "scores.json"
BY_REGION_FILE = "by_region.csv"
BY_PATIENT_FILE = "by_patient.csv"
AGREEMENT_FILE = "agreement.csv"
UNFINISHED = ".unfinished"
REPLACED = "replaced"
_BEFORE_GLASS_WAS_LEFT_OUT = "Made by nnunet-ext 0.1.0, which counted glass and specks in classes. Segment it again."


def read_summary(folder: Path) -> Summary | None:
    """None unless `folder` is a slide's result, finished or not."""
    if not begins_with(folder / SUMMARY_FILE, json_signature("notice", "slide")):
        return None
    with suppress(ValueError):
        summary: Summary = json.loads((folder / SUMMARY_FILE).read_bytes())
        summary.setdefault("warnings", [_BEFORE_GLASS_WAS_LEFT_OUT])
        return summary
    return None


def summaries_in(output: Path) -> dict[str, Summary]:
    """Of every finished slide, by its folder's name."""
    return {path.name: summary for path in sorted(output.glob("[!.]*")) if (summary := read_summary(path))}


def recorded_slide(folder_name: str, summary: Summary) -> SlideFile:
    """The names of a result's slide. It may be gone, and which of its file's images it is, is not known."""
    number = summary["slide"].get("scene")
    name = folder_name if folder_name in summary["slide"]["path"] else _without_tag(folder_name)
    stem = name.removesuffix(f"_scene{number}") if number else name
    return SlideFile(Path(summary["slide"]["path"]), stem, scene_number=number)


def _without_tag(name: str) -> str:
    return re.sub(r"-[0-9a-f]{8}$", "", name)


class SlideIdentity:
    """Reads the slide's bytes only when its path and time do not settle a question."""

    def __init__(self, file: SlideFile) -> None:
        self.file = file
        self._stamp = {
            "path": str(file.path.resolve()),
            "scene": file.scene_number,
            "bytes": file.size,
            "modified": max(path.stat().st_mtime_ns for path in file.files),
        }

    @cached_property
    def _digest(self) -> str:
        return self.file.digest()

    def record(self, earlier: Sequence[Summary]) -> Summary:
        """The start of a summary's `slide`. `earlier` are others, whose hash holds if the file is unchanged."""
        unchanged = [each["sha256"] for each in earlier if "sha256" in each and self._stamp.items() <= each.items()]
        return self._stamp | {"sha256": unchanged[0] if unchanged else self._digest}

    def has_path_of(self, owner: Summary) -> bool:
        return (owner["path"], owner.get("scene")) == (self._stamp["path"], self._stamp["scene"])

    def is_unchanged_since(self, owner: Summary) -> bool:
        return all(owner.get(key) == value for key, value in self._stamp.items())

    def has_content_of(self, owner: Summary) -> bool:
        if (owner["bytes"], owner.get("scene")) != (self._stamp["bytes"], self._stamp["scene"]):
            return False
        if "sha256" in owner:
            return bool(owner["sha256"] == self._digest)
        # Release 0.1.0 kept no hash.
        original = Path(owner["path"])
        return (
            digest_of([original]) == self._digest
            if original.is_file()
            else owner["modified"] == self._stamp["modified"]
        )


def result_names(slides: Sequence[SlideFile], output: Path, reserved: Collection[str]) -> dict[SlideFile, str]:
    """The folder that a slide has from any earlier run. Else its name, with a tag of its path if that is taken."""
    existing = [*output.glob("[!.]*"), *filter(Path.is_dir, (output / UNFINISHED).glob("*"))]
    owners: dict[str, dict[str, Summary]] = defaultdict(dict)
    for folder in existing:
        if summary := read_summary(folder):
            for name in {folder.name, _without_tag(folder.name)}:
                owners[name].setdefault(folder.name, summary["slide"])
    identities = {slide: SlideIdentity(slide) for slide in slides}
    names: dict[SlideFile, str] = {}
    claimed: set[str] = set()
    # All paths first, so that a copy cannot take the folder of a slide that is in this run too.
    for is_owner in (SlideIdentity.has_path_of, SlideIdentity.has_content_of):
        for slide in (slide for slide in slides if slide not in names):
            free = ((name, owner) for name, owner in owners[slide.name].items() if name not in claimed)
            if own := next((name for name, owner in free if is_owner(identities[slide], owner)), None):
                names[slide] = own
                claimed.add(own)
    started = [name for folders in owners.values() for name in folders]
    taken = {name.casefold() for name in (REPLACED, *reserved, *started, *(path.name for path in output.glob("*")))}
    for slide in (slide for slide in slides if slide not in names):
        name, tag = slide.name, bytes(slide.path.resolve())
        while name.casefold() in taken or name.startswith("."):
            tag = hashlib.sha256(tag).digest()
            name = f"{slide.name.lstrip('.')}-{tag.hex()[:8]}"
        names[slide] = name
        taken.add(name.casefold())
    return {slide: names[slide] for slide in slides}
