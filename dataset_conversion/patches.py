"""`convert patches`: images that are already cut, each with a mask image."""

from collections.abc import Sequence
from pathlib import Path

from dataset_conversion.cases import Case, write_case
from dataset_conversion.cohort import Cohort
from dataset_conversion.patients import find_patients
from dataset_conversion.writer import Converted, Destination, Draft, drafting
from nnunet_ext import mask_legend
from nnunet_ext.errors import FileError, refuse_all
from nnunet_ext.files import visible_files
from nnunet_ext.images import IMAGE_SUFFIXES, read_rgb, resized
from nnunet_ext.names import safe_names
from nnunet_ext.pairing import Pairing, has_mask_suffix, pair_by_stem, subfolder
from nnunet_ext.progress import track
from nnunet_ext.slides.geometry import checked_mpp


def convert_patches(
    source: Path,
    destination: Destination,
    *,
    masks: Path | None = None,
    labels: Sequence[str] = (),
    groups: Path | None = None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    seed: int = 0,
) -> Converted:
    with drafting(destination, source, masks or source) as draft:
        cohort = write_patches(draft, source, masks, labels, groups, patient_pattern, mpp)
        cohort.settings["seed"] = seed
        cohort.cross_validate(seed)
        return draft.publish(cohort)


def write_patches(
    draft: Draft,
    source: Path,
    masks: Path | None,
    labels: Sequence[str],
    groups: Path | None,
    patient_pattern: str | None,
    mpp: float | None,
    side: int | None = None,
) -> Cohort:
    """Checks every file, then writes the cases, resized if `side` is given. The cohort is not yet split."""
    mpp = None if mpp is None else checked_mpp(mpp, "--mpp")
    pairing, skipped = _pair(source, masks)
    legend = _check_files(pairing, labels)
    patients = find_patients(pairing.images, groups, patient_pattern)
    cases = []
    for stem, name in track(safe_names(pairing.images).items(), "Writing cases"):
        image, mask = read_rgb(pairing.images[stem]), legend.apply(pairing.partners[stem])
        height, width = mask.shape
        content = write_case(draft.folder, name, *(resized(image, mask, side) if side else (image, mask)))
        mpp_x, mpp_y = (mpp * width / side, mpp * height / side) if mpp and side else (mpp, mpp)
        cases.append(Case(name, content, patients[stem] if patients else stem, stem, mpp_x=mpp_x, mpp_y=mpp_y))
    settings: dict[str, object] = {"converter": "patches", "labels": list(labels), "mpp": mpp}
    cohort = Cohort(legend.labels, cases, settings, "patient" if patients else "case", skipped=skipped)
    if not patients:
        cohort.warnings.append("No patients were given. Name them with --groups or --patient-pattern.")
    return cohort


def _pair(source: Path, masks: Path | None) -> tuple[Pairing, list[tuple[str, str]]]:
    image_folder = subfolder(source, "images") or source
    mask_folder = masks or subfolder(source, "masks")
    if mask_folder is None:
        raise FileError(source, "has no folder 'masks'. Give a folder with 'images' and 'masks', or use --masks.")
    images, partners = visible_files(image_folder, IMAGE_SUFFIXES), visible_files(mask_folder, IMAGE_SUFFIXES)
    if image_folder.resolve() == mask_folder.resolve():
        partners = [path for path in images if has_mask_suffix(path)]
        images = sorted(set(images) - set(partners))
    if not images:
        raise FileError(image_folder, "holds no PNG, TIFF, BMP or JPEG image. Check the path.")
    used = {*images, *partners, mask_folder}
    others = sorted({*image_folder.glob("[!.]*"), *mask_folder.glob("[!.]*")} - used)
    return pair_by_stem(images, partners), [(path.name, "not a PNG, TIFF, BMP or JPEG file") for path in others]


def _check_files(pairing: Pairing, labels: Sequence[str]) -> mask_legend.Legend:
    names = mask_legend.parse_labels(labels)
    problems = [
        *pairing.problems,
        *(FileError(mask, "has no image of its name. Add it or remove the mask.") for mask in pairing.orphans),
    ]
    surveys = {}
    for stem, image in track(pairing.images.items(), "Checking files"):
        mask = pairing.partners.get(stem)
        shapes = {}
        try:
            shapes[image] = read_rgb(image).shape[:2]
        except FileError as problem:
            problems.append(problem)
        if mask is None:
            problems.append(FileError(image, f"has no mask. Add {stem}.png or {stem}_mask.png to the masks."))
            continue
        try:
            surveys[mask], shapes[mask] = mask_legend.survey(mask)
        except FileError as problem:
            problems.append(problem)
        if len(set(shapes.values())) > 1:
            image_size, mask_size = (f"{width} x {height}" for height, width in shapes.values())
            problems.append(FileError(mask, f"is {mask_size}, but its image is {image_size}. Export both at one size."))
    legend, unclear = mask_legend.make_legend(surveys, names)
    refuse_all("Nothing was converted. Put these files right and run again:", [*problems, *unclear])
    return legend
