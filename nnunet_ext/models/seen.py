"""`fold_N/seen.json`: whose tissue a fold has been trained on, also through the models that it started from."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.colour_profiles import STORED_FILE
from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.models.carried import carry_json, holder_of, read_fold_json
from nnunet_ext.models.checkpoints import SEEN_FILE
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.files import digest_of, read_json, write_json
from nnunet_ext.storage.names import identifier_key


@dataclass(frozen=True)
class Candidate:
    """A slide that is to be predicted by a fold that has not seen it. Copies of it share one of its `hashes`."""

    file: SlideFile
    level0: Resolution
    patient: str
    hashes: tuple[str, ...]


class Seen(BaseModel):
    """The patients, slides and hashes of all that a fold or a classifier has been trained on.

    Where patients are not named, slides or images stand for them. `pixels` are hashes of the slides or images: of a
    thumbnail and, since version 2, of the file's bytes too. Unless it `has_all_hashes`, some can be known again only by
    their names. `started_from` is the hash of the checkpoint that a fine-tuned fold began with.
    """

    format_version: Literal[1, 2] = 2
    patients: list[str] = []
    slides: list[str] = []
    pixels: list[str] = []
    has_all_hashes: bool = False
    started_from: str | None = None

    @classmethod
    def read(cls, file: Path) -> "Seen":
        """Reads a `seen.json` of any version, or the copy that nnU-Net's zip has carried."""
        try:
            return cls.model_validate(read_fold_json(file))
        except ValidationError as error:
            raise FileError(holder_of(file), f"is damaged, or from a newer nnunet-ext: {error}") from error

    @classmethod
    def of(cls, dataset: RawDataset, cases: Sequence[str]) -> "Seen":
        """What a model has seen once it is trained on these `cases`."""
        patients, slides, hashes = zip(*(identities(dataset, case) for case in cases), strict=True)
        other_names = [name for name, own in dataset.other_patient_names.items() if identifier_key(own) in patients]
        return cls(
            patients=sorted({*patients, *other_names}),
            slides=sorted(set(slides)),
            pixels=sorted(set().union(*hashes)),
            has_all_hashes=all(map(dataset.slide_hashes, cases)),
        )

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            **{key: sorted({*getattr(self, key), *getattr(other, key)}) for key in ("patients", "slides", "pixels")},
            has_all_hashes=self.has_all_hashes and other.has_all_hashes,
        )

    @property
    def is_whole(self) -> bool:
        """Whether it can tell of any slide if it was trained on. An exported model's has no names."""
        return bool(self.slides) or self.has_all_hashes

    @cached_property
    def _sets(self) -> tuple[set[str], set[str], set[str]]:
        return set(self.patients), set(self.slides), set(self.pixels)

    def includes(self, patient: str, slide: str, hashes: Collection[str], by_name: bool = True) -> bool:
        """Whether a slide was trained on, going by its `hashes` and, if `by_name`, by its name or its patient's."""
        patients, slides, all_pixels = self._sets
        has_name = identifier_key(patient) in patients or identifier_key(slide) in slides
        return not all_pixels.isdisjoint(hashes) or (by_name and has_name)


def identities(dataset: RawDataset, case: str) -> tuple[str, str, tuple[str, ...]]:
    """A case's patient, its slide, and whichever hashes are known that its copies share."""
    row = dataset.manifest.get(case, {})
    hashes = dataset.slide_hashes(case)
    if not hashes and not dataset.is_tiled:
        ending = dataset.description["file_ending"]
        file = dataset.training_images.get(case) or dataset.folder / "imagesTs" / f"{case}_0000{ending}"
        hashes = (digest_of([file])[:16],) if file.is_file() else ()
        hashes += tuple(filter(None, [row.get(STORED_FILE)]))
    return identifier_key(row.get("patient", case)), identifier_key(row.get("slide", case)), hashes


def is_as_trained_on(dataset: RawDataset, model: Path) -> bool:
    """Whether the dataset is at hand, and unchanged since the model in that results folder was trained."""
    is_at_hand = (dataset.folder / DESCRIPTION_FILE).is_file()
    return is_at_hand and data_hash(dataset.description) == data_hash(read_json(model / DESCRIPTION_FILE))


def dataset_of(model: Path) -> RawDataset | None:
    """The dataset that a model was trained on. It is None for an export, and if it has gone or changed."""
    if not folders.is_set(folders.RAW) or not (model / DESCRIPTION_FILE).is_file():
        return None
    dataset = RawDataset(folders.root(folders.RAW) / read_json(model / "plans.json")["dataset_name"])
    return dataset if is_as_trained_on(dataset, model) else None


def read_seen(model: Path, fold: int | str) -> Seen:
    """What a fold was trained on. Without `seen.json`, that is worked out from its dataset, if that is unchanged."""
    file = model / f"fold_{fold}" / SEEN_FILE
    if read_fold_json(file) is not None:
        return Seen.read(file)
    dataset = RawDataset(folders.root(folders.RAW) / read_json(model / "plans.json")["dataset_name"])
    if is_as_trained_on(dataset, model):
        if fold == "all":
            return Seen.of(dataset, list(dataset.training_images))
        if int(fold) < len(dataset.folds):
            return Seen.of(dataset, dataset.folds[int(fold)]["train"])
    raise FileError(
        file.parent,
        f"does not record whom it was trained on. Put its dataset back in {dataset.folder}, as it was then.",
    )


def _exported_file(model: Path, fold: int | str) -> Path:
    return model / f"fold_{fold}.{SEEN_FILE}"


def recorded_seen(model: Path, fold: int | str) -> Seen | None:
    """What a fold of a results folder or of an exported model was trained on. None where nothing says."""
    for file in (model / f"fold_{fold}" / SEEN_FILE, _exported_file(model, fold)):
        if read_fold_json(file) is not None:
            return Seen.read(file)
    if (model / "plans.json").is_file():
        with suppress(UserError):
            return read_seen(model, fold)
    return None


def carry_seen(model: Path, fold: int) -> None:
    """Lets nnU-Net's zip carry what a fold without `seen.json` was trained on, while its dataset can still tell.

    It writes no such file, since nnU-Net's own trainer would leave that in place when it trains the fold again.
    """
    file = model / f"fold_{fold}" / SEEN_FILE
    if read_fold_json(file) is None and (seen := recorded_seen(model, fold)):
        carry_json(file, seen.model_dump())


def export_seen(seen: Seen, model: Path, fold: int | str) -> None:
    """Writes a fold's hashes into an exported `model`, which must name no patient or slide."""
    nameless = Seen(pixels=seen.pixels, has_all_hashes=seen.has_all_hashes)
    write_json(_exported_file(model, fold), nameless.model_dump())
