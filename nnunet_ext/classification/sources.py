"""Labelled images from a folder for each class, a table, GlaS or EBHI-Seg, with their resolutions and folds."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_ext.datasets import ebhi, glas
from nnunet_ext.datasets.patients import Groups, find_patients, in_one_spelling, refuse_false_patients
from nnunet_ext.datasets.splits import FOLD_COUNT, Member, partition
from nnunet_ext.errors import FileError, UserError, refuse_all, some_of
from nnunet_ext.imaging.images import IMAGE_SUFFIXES
from nnunet_ext.models.seen import Seen
from nnunet_ext.runtime.progress import track
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.inputs import find_slides
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.storage.files import digest_of, visible_files
from nnunet_ext.storage.names import identifier_key, match_key
from nnunet_ext.storage.pairing import masks_among, subfolder
from nnunet_ext.storage.tables import is_missing, read_user_table

_PART_OF_A_SPLIT = re.compile(r"(train|test|val|valid)(ing|ation)?([-_ ]?(set|data))?")
_GLAS_LABEL = "grade (glas)"


@dataclass(frozen=True)
class LabelledImage:
    """An image with its class. `name` is the path as the source gives it, and `digest` is of the file's bytes."""

    name: str
    path: Path
    label: str
    patient: str | None = None
    digest: str = ""

    @property
    def group(self) -> str:
        """Copies of one file stay together even where no patients are known."""
        return self.patient or self.digest


@dataclass(frozen=True)
class Collection:
    """The labelled images of one source, with the resolution and the credit that a public cohort comes with."""

    images: list[LabelledImage]
    mpp: float | None = None
    credit: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        return sorted({image.label for image in self.images}, key=match_key)

    @property
    def has_patients(self) -> bool:
        return all(image.patient for image in self.images)

    def as_seen(self) -> Seen:
        """The patients and files that a classifier has seen once it is trained on these images."""
        patients = {identifier_key(image.patient) for image in self.images if image.patient}
        return Seen(patients=sorted(patients), pixels=sorted({image.digest for image in self.images}))


def names_patients(source: Path) -> bool:
    """Whether a source itself says whose each image is."""
    return _found_in(source).has_patients


def _found_in(source: Path) -> Collection:
    if not source.exists():
        raise FileError(source, "does not exist. Check the path.")
    if source.name.lower() == "grade.csv" and glas.images_in(source.parent):
        source = source.parent
    if source.is_file():
        return _from_table(source)
    if glas.grade_table(source) and glas.images_in(source):
        return _from_glas(source)
    return _from_ebhi(ebhi.root_of(source)) or _from_folders(source)


def read_collection(source: Path, groups: Groups | None = None, patient_pattern: str | None = None) -> Collection:
    """Reads and checks a source's labelled images. `groups` and `patient_pattern` name patients where it does not."""
    found = _found_in(source)
    images = sorted(found.images, key=lambda image: image.name)
    refuse_all(
        f"{source} names images that do not exist. A table's paths count from its own folder:",
        [image.path for image in images if not image.path.is_file()],
    )
    if found.has_patients and (groups or patient_pattern):
        raise UserError(f"{source} names the patients itself. Leave out --groups and --patient-pattern.")
    names = {image.path.stem: [image.path.stem, image.path.name] for image in images}
    if by_stem := find_patients(names, groups, patient_pattern):
        patients = {image.name: by_stem[image.path.stem] for image in images}
    else:
        patients = in_one_spelling({image.name: image.patient for image in images if image.patient})
        refuse_false_patients(source, patients)
    labels = in_one_spelling({image.name: image.label for image in images})
    images = [
        replace(image, label=labels[image.name], patient=patients.get(image.name), digest=digest_of([image.path]))
        for image in images
    ]
    _refuse_contradicting_copies(images)
    collection = replace(found, images=images)
    if len(collection.classes) < 2:
        raise FileError(source, f"has fewer than two classes ({some_of(collection.classes) or 'none'}). Add another.")
    return collection


def resolutions_of(
    collection: Collection, mpp: Resolution | None, assumed: Resolution | None = None
) -> tuple[dict[LabelledImage, Resolution], list[str]]:
    """Each image's resolution, and notes for the user. `assumed` is for images that record none, without `mpp`.

    Every image is opened, so that all the unreadable ones are named before any long work.
    """
    given = mpp or (Resolution(collection.mpp, collection.mpp) if collection.mpp else None)
    files = {image: find_slides([image.path]) for image in collection.images}
    problems = [problem for found in files.values() for problem in found.failures]
    problems += [
        FileError(image.path, "holds several scenes, and a label is of one image. Export each apart.")
        for image, found in files.items()
        if len(found.slides) > 1 or any(slide.scene for slide in found.slides)
    ]
    scans = {image: found.slides[0] for image, found in files.items() if found.slides}
    stated = StatedResolution(override=given, assumed=assumed)
    decided = decide_resolutions(list(scans.values()), stated, option="--mpp")
    problems += decided.failures
    for scan in track(decided.of, "Checking images"):
        try:
            with scan.open() as slide:
                slide.read(Frame(1, 1, 1, 1), Box(0, 0, 1, 1))
        except FileError as problem:
            problems.append(problem)
    refuse_all("Nothing was trained or scored. Put these images right and run again:", problems)
    return {image: decided.of[scan] for image, scan in scans.items()}, list(decided.notes)


def assign_folds(collection: Collection, seed: int) -> list[int]:
    """The fold that holds out each image. There are five, or as many as the rarest class has patients.

    Folds are stratified by class, and keep each patient together, or else the copies of each image.
    """
    images, classes = collection.images, collection.classes
    unit = "patients" if collection.has_patients else "different images"
    groups = {label: {image.group for image in images if image.label == label} for label in classes}
    refuse_all(
        f"Each class needs two {unit} or more, to be both learnt and scored. Add some, or remove the class:",
        [f"'{label}' has only one" for label in classes if len(groups[label]) < 2],
    )
    count = min(FOLD_COUNT, *map(len, groups.values()))
    members = [Member(image.name, image.group, [image.label == label for label in classes]) for image in images]
    fold_of = partition(members, [1] * count, seed, unit)
    for label in classes:
        if len({fold_of[group] for group in groups[label]}) < 2:
            raise UserError(f"All {unit} of '{label}' fell into one fold. Add more of them, or change the seed.")
    return [fold_of[image.group] for image in images]


def _from_table(table: Path) -> Collection:
    rows = read_user_table(table, ("image", "label"), optional=("patient",))
    # A column of patients that went unnoticed would let a patient into both sides of a split.
    named = [column for column in rows[0] if "patient" in column] if rows else []
    if named and "patient" not in named:
        raise FileError(
            table, f"has a column '{named[0]}'. Name it 'patient' if it identifies them, or else remove it."
        )
    if unlabelled := [f"{row['image']} ({row['label']!r})" for row in rows if is_missing(row["label"])]:
        raise FileError(table, f"has no label for {some_of(unlabelled)}. Fill it in or remove the row.")
    images: dict[Path, LabelledImage] = {}
    for row in rows:
        name = row["image"].replace("\\", "/")
        image = LabelledImage(name, table.parent / Path(name).expanduser(), row["label"], row.get("patient"))
        if images.setdefault(image.path.resolve(), image) is not image:
            raise FileError(table, f"lists {row['image']} twice. Keep one row.")
    return Collection(list(images.values()))


def _from_glas(source: Path) -> Collection:
    grades, paths = glas.read_grades(source, _GLAS_LABEL), glas.images_in(source)
    refuse_all(
        "These images have no row in Grade.csv. Use the release's file:",
        [path for path in paths if match_key(path.stem) not in grades],
    )
    images = []
    for path in paths:
        row = grades[match_key(path.stem)]
        images.append(
            LabelledImage(path.relative_to(source).as_posix(), path, row[_GLAS_LABEL].lower(), row["patient id"])
        )
    return Collection(images, glas.MPP, glas.CREDIT)


def _from_ebhi(source: Path) -> Collection | None:
    """None unless every folder is a diagnosis with the folders `image` and `label`, as in the release."""
    images = []
    for diagnosis in _folders_in(source):
        folder = subfolder(diagnosis, "image")
        if folder is None or subfolder(diagnosis, "label") is None:
            return None
        for path in visible_files(folder, IMAGE_SUFFIXES):
            name = path.relative_to(source).as_posix()
            images.append(LabelledImage(name, path, diagnosis.name, ebhi.case_number(path)))
    return Collection(images, credit=ebhi.CREDIT) if images else None


def _folders_in(source: Path) -> list[Path]:
    return [path for path in sorted(source.iterdir()) if path.is_dir() and not path.name.startswith((".", "__"))]


def _from_folders(source: Path) -> Collection:
    if loose := visible_files(source, IMAGE_SUFFIXES):
        raise FileError(
            source,
            f"holds images outside any class's folder ({some_of((path.name for path in loose), 3)}). Move each into "
            "a folder named after its class, or give a CSV file with the columns image and label.",
        )
    folders = _folders_in(source)
    if parts := [folder.name for folder in folders if _PART_OF_A_SPLIT.fullmatch(match_key(folder.name))]:
        raise FileError(source, f"has the folders {some_of(parts)}, which are no classes. Give one that holds classes.")
    images, passed_over = [], []
    for folder in folders:
        if not (paths := visible_files(folder, IMAGE_SUFFIXES, recursive=True)):
            raise FileError(folder, "holds no image, so it cannot be a class. Fill it or move it away.")
        if masks := masks_among(paths):
            raise FileError(folder, f"holds masks ({some_of((path.name for path in masks), 3)}). Move them away.")
        images += [LabelledImage(path.relative_to(source).as_posix(), path, folder.name.strip()) for path in paths]
        passed_over += [
            path.relative_to(source)
            for path in sorted(folder.rglob("[!.]*.*"))
            if path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES
        ]
    warning = f"These files are not PNG, TIFF, BMP or JPEG images and were not used: {some_of(passed_over)}."
    return Collection(images, warnings=[warning] if passed_over else [])


def _refuse_contradicting_copies(images: list[LabelledImage]) -> None:
    firsts: dict[str, LabelledImage] = {}
    pairs = [(firsts.setdefault(image.digest, image), image) for image in images]
    refuse_all(
        "These are copies of one file under different classes or patients. Keep one of each:",
        [f"{a.path} and {b.path}" for a, b in pairs if (a.label, a.patient) != (b.label, b.patient)],
    )
