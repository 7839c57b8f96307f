"""COCO's JSON, with objects as polygons or as run lengths."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.features import rasterize
from rasterio.transform import Affine
from shapely.errors import ShapelyError

from dataset_conversion.pipeline.patch_files import IMAGE_FOLDERS, Patch
from dataset_conversion.typed.objects import TypedCohort, TypedObjects, painted
from nnunet_ext.errors import FileError, some_of
from nnunet_ext.imaging.images import IMAGE_SUFFIXES, image_shape
from nnunet_ext.slides.annotations.shapes import outline
from nnunet_ext.storage.files import read_json, visible_files
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.pairing import stem_of, subfolder

_JSON = frozenset({".json"})
_KEYS = {"images", "annotations", "categories"}


def find_coco(source: Path, masks: Path | None) -> TypedCohort | None:
    """None unless `masks` is a JSON file, or COCO's JSON lies in it, in `source` or in its folder `annotations`."""
    if masks and masks.is_file():
        files = [masks]
    else:
        folders = [masks] if masks else [source, subfolder(source, "annotations"), subfolder(source, *IMAGE_FOLDERS)]
        files = [path for folder in folders if folder for path in visible_files(folder, _JSON)]
    contents = {path: read_json(path) for path in files}
    found = [path for path, root in contents.items() if isinstance(root, dict) and root.keys() >= _KEYS]
    if len(found) > 1:
        raise FileError(source, f"has several files of COCO's JSON: {some_of(found)}. Choose one with --masks.")
    if not found:
        if masks in files:
            raise FileError(files[0], "is not COCO's JSON, with images, annotations and categories. Export it so.")
        return None
    with _naming_faults(found[0]):
        return _cohort_of(source, found[0], contents[found[0]])


@contextmanager
def _naming_faults(path: Path, where: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(path, f"cannot be read as COCO's JSON{where}: {cause}. Export it again.") from error


def _cohort_of(source: Path, path: Path, root: Mapping[str, Any]) -> TypedCohort:
    categories, images = _by_id(root["categories"], "categories"), _by_id(root["images"], "images")
    if not images:
        raise ValueError("it lists no image")
    of_image = defaultdict(list)
    for annotation in root["annotations"]:
        for key, known in (("image_id", images), ("category_id", categories)):
            if str(annotation[key]) not in known:
                raise ValueError(f"an annotation has the {key} {annotation[key]}, which is not listed")
        of_image[str(annotation["image_id"])].append(annotation)
    cohort = TypedCohort({}, has_file_per_image=False)
    # Roboflow lists a parent of the other categories, which no object has.
    idle = {str(category.get("supercategory")) for category in categories.values()}
    used = {str(annotation["category_id"]) for annotation in root["annotations"]}
    cohort.type_names = {
        int(number): str(category["name"]).strip()
        for number, category in categories.items()
        if number in used or category["name"] not in idle or category["name"] == category.get("supercategory")
    }
    files = _image_files(source)
    firsts: dict[str, Path] = {}
    for number, image in images.items():
        try:
            file = _file_of(str(image["file_name"]), files, source, path)
            if (key := match_key(stem_of(file))) in firsts:
                raise FileError(path, f"lists two images of one name, {firsts[key]} and {file}. Keep or rename one.")
        except FileError as problem:
            cohort.problems.append(problem)
            continue
        firsts[key] = file
        cohort.readers[Patch(stem_of(file), file)] = partial(_read, path, file, image, of_image[number])
    unlisted = {file for alike in files.values() for file in alike} - set(firsts.values())
    cohort.skipped += [(file.name, f"not listed in {path.name}") for file in sorted(unlisted)]
    if empty := [str(image["file_name"]) for number, image in images.items() if not of_image[number]]:
        cohort.warnings.append(f"{len(empty)} images have no annotation, and are all background: {some_of(empty)}.")
    return cohort


def _by_id(entries: Sequence[Mapping[str, Any]], what: str) -> dict[str, Mapping[str, Any]]:
    by_id = {str(entry["id"]): entry for entry in entries}
    if len(by_id) < len(entries):
        raise ValueError(f"two of its {what} have one id")
    return by_id


def _image_files(source: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for file in visible_files(source, IMAGE_SUFFIXES, recursive=True):
        files[match_key(file.name)].append(file)
    return files


def _file_of(stated: str, files: Mapping[str, list[Path]], source: Path, path: Path) -> Path:
    """Tools write a bare name, a relative path, or a path on their own machine. Only files in `source` are read."""
    relative = PurePosixPath(stated.replace("\\", "/"))
    alike = files.get(match_key(relative.name), [])
    exact = [
        file
        for folder in (source, subfolder(source, *IMAGE_FOLDERS), path.parent)
        for file in alike
        if folder and file == folder / relative
    ]
    if exact or len(alike) == 1:
        return (exact or alike)[0]
    if alike:
        raise FileError(
            path, f"lists {stated}, which could be {some_of(alike)}. Give its images' folder as the source."
        )
    raise FileError(path, f"lists {stated}, which is not in {source}. Add the image.")


def _read(path: Path, file: Path, image: Mapping[str, Any], annotations: Sequence[Mapping[str, Any]]) -> TypedObjects:
    height, width = shape = image_shape(file)
    with _naming_faults(path, f", for {file.name}"):
        stated = int(image.get("width") or width), int(image.get("height") or height)
        if stated != (width, height):
            raise FileError(
                file, f"is {width} x {height}, but {stated[0]} x {stated[1]} in {path.name}. Use the annotated image."
            )
        objects, crowds = [], np.zeros(shape, bool)
        for annotation in annotations:
            if not (segmentation := annotation.get("segmentation")):
                raise FileError(path, f"has an object of {file.name} with only a box. Export the objects' outlines.")
            pixels = (_run_pixels if isinstance(segmentation, dict) else _polygon_pixels)(segmentation, height, width)
            if int(annotation.get("iscrowd") or 0):
                crowds.flat[pixels] = True
            else:
                objects.append((int(annotation["category_id"]), pixels))
    return replace(painted(path, shape, objects), ignored=crowds if crowds.any() else None)


def _polygon_pixels(polygons: Sequence[Sequence[float]], height: int, width: int) -> NDArray[np.intp]:
    """The flat indices of the pixels whose centres lie in any of the polygons, each given as x, y, x, y and so on."""
    parts = [part for points in polygons if (part := outline(np.reshape(points, (-1, 2)))).area]
    if not parts:
        return np.zeros(0, np.intp)
    bounds = np.clip(shapely.total_bounds(parts), 0, (width, height) * 2)
    (left, top), (right, bottom) = np.floor(bounds[:2]).astype(int), np.ceil(bounds[2:]).astype(int)
    if left == right or top == bottom:
        return np.zeros(0, np.intp)
    inside = rasterize(parts, (bottom - top, right - left), transform=Affine.translation(left, top), dtype="uint8")
    rows, columns = np.nonzero(inside)
    return (rows + top) * width + columns + left


def _run_pixels(encoded: Mapping[str, Any], height: int, width: int) -> NDArray[np.intp]:
    """Runs go down the columns, and are by turns outside and inside the object."""
    counts = encoded["counts"]
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    if list(encoded["size"]) != [height, width] or lengths.min() < 0 or sum(lengths.tolist()) != height * width:
        raise ValueError("an object's run lengths do not fit its image's size")
    inside = lengths[1::2]
    outside_before = np.cumsum(lengths[::2])[: len(inside)]
    columns, rows = np.divmod(np.arange(inside.sum()) + np.repeat(outside_before, inside), height)
    return rows * width + columns


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths.

    A character, less 48, has five bits of a signed number, the lowest first, and a sixth that says whether more follow.
    From the fourth number on, each is the difference from the last but one.
    """
    lengths: list[int] = []
    number = bits = 0
    for character in text:
        has_more, digit = divmod(ord(character) - 48, 32)
        if has_more not in (0, 1) or bits > 64:
            raise ValueError("an object's run lengths are damaged")
        number, bits = number | digit << bits, bits + 5
        if not has_more:
            signed = number - (1 << bits) if digit >= 16 else number
            lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
            number = bits = 0
    return lengths
