"""`cohort.json`: the slides of a folder of results, each known by its content, and the options of its tables."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.segmentation.compartment_counts import Compartments
from nnunet_ext.segmentation.options import OutputOptions
from nnunet_ext.segmentation.remembered_options import ReferenceOptions, TableOptions
from nnunet_ext.segmentation.result_folders import COHORT_FILE, REPLACED, SUMMARY_FILE
from nnunet_ext.segmentation.summary import SlideSummary, read_summary
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash, hashes_of
from nnunet_ext.slides.inputs import SlideFile, find_slides
from nnunet_ext.slides.outlines.source import OutlineFiles
from nnunet_ext.slides.regions import RegionFiles
from nnunet_ext.storage.files import reuse_key, write_json
from nnunet_ext.storage.names import matches_any
from nnunet_ext.storage.outputs import read_our_json
from nnunet_ext.storage.pairing import stem_of

State = Literal["done", "waiting", "out of date", "failed"]
# In bytes. File systems allow 255, and a result's name also goes into those of its lock and of its dated copies.
_MAX_NAME_BYTES = 200


class Entry(BaseModel):
    """One slide of a cohort. `name` is its row's and its folder's, and `error` says why it is not done.

    `content` is the hash of its `file`, whose size and time were then `stamp`. `earlier_names` are folders that still
    hold its results from before it was renamed. It keeps the `groups`, `regions`, `tissue` and `annotations` that it
    was given, and `has_reference` says that it was found in the last. `copies` are those that this run came upon,
    and `sha256` is the hash of all its bytes, if this run has read them. A tissue microarray has no `patient`, but one
    for each of its `cores`.
    """

    name: str = ""
    file: SlideFile
    content: str | None = None
    stamp: tuple[int, int] | None = None
    mpp: Resolution | None = None
    patient: str | None = None
    cores: dict[str, str] = {}
    outputs: OutputOptions = OutputOptions()
    groups: Path | None = None
    regions: RegionFiles | None = None
    tissue: RegionFiles | None = None
    outlines: OutlineFiles | None = None
    annotations: ReferenceOptions | None = None
    has_reference: bool = False
    state: State = "waiting"
    error: str = ""
    warnings: list[str] = []
    earlier_names: list[str] = []
    copies: list[SlideFile] = Field(default=[], exclude=True)
    sha256: str | None = Field(default=None, exclude=True)

    @property
    def is_at_hand(self) -> bool:
        return self.file.path.exists()

    @property
    def patients(self) -> list[str]:
        return [self.patient] if self.patient else list(dict.fromkeys(self.cores.values()))

    @property
    def folder_names(self) -> list[str]:
        return [self.name, *self.earlier_names]


class Record(BaseModel):
    """The slides of a folder of results, and the options of its tables.

    `leaving` are the folders of slides that were taken out, until they have been set aside. `training_patients` are
    the patients that its tables have given to slides that a model was trained on. `compartments` are those of
    `--within`, and `way_to_compartments` leads from this folder to that one.
    """

    format_version: Literal[1, 2] = 2
    tables: TableOptions = TableOptions()
    slides: list[Entry] = []
    leaving: list[str] = []
    training_patients: dict[str, str] = {}
    compartments: Compartments | None = None
    way_to_compartments: Path | None = None

    @classmethod
    def read(cls, output: Path) -> "Record":
        """Reads a folder's record. One of 0.1.0 or 0.2.0 has none, so its slides are those with a result."""
        file = output / COHORT_FILE
        if not file.exists():
            return cls(slides=_entries_of_results(output))
        if (content := read_our_json(file, "tables", "slides")) is None:
            raise FileError(
                file, "is damaged, or was not written by this command. Move it away, or choose another folder with -o."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise FileError(file, f"is damaged, or from a newer nnunet-ext. Move it away. {error}") from error

    def save(self, output: Path) -> None:
        """Writes the record into its folder."""
        write_json(output / COHORT_FILE, self.model_dump(mode="json") | {"format_version": 2})

    def remove(self, patterns: Sequence[str]) -> None:
        """Takes out the slides that `patterns` name. A pattern that names none is refused."""
        for pattern in patterns:
            # Namesakes differ only in the names of their rows.
            gone = [entry for entry in self.slides if entry.name == pattern]
            gone = gone or [entry for entry in self.slides if matches_any([entry.name, *entry.file.names], [pattern])]
            if not gone:
                names = some_of(entry.name for entry in self.slides) or "none"
                raise UserError(f"--remove {pattern} is no slide of this folder. It has {names}.")
            self._drop(gone)

    def _drop(self, gone: Sequence[Entry]) -> None:
        self.leaving += [name for entry in gone for name in entry.folder_names if name]
        self.slides = [entry for entry in self.slides if not any(entry is other for other in gone)]

    def admit(self, files: Sequence[SlideFile], output: Path) -> tuple[list[Entry], list[str]]:
        """Enters the slides of a run, and those whose file has changed. Returns the run's entries, and notes.

        A slide is the entry of its content, whatever it is called now. Else it takes the place of the one at its path.
        """
        at_path = {_place(entry.file): entry for entry in self.slides}
        named = set(map(_place, files))
        changed = [
            entry.file
            for entry in self.slides
            if _place(entry.file) not in named and entry.is_at_hand and entry.stamp != _stamp(entry.file)
        ]
        by_content: dict[str, list[SlideFile]] = defaultdict(list)
        digests: dict[SlideFile, str | None] = {}
        for file in (*files, *changed):
            known = at_path.get(_place(file))
            is_unchanged = known and known.content and known.stamp == _stamp(file)
            content, digests[file] = (str(known.content), None) if known and is_unchanged else hashes_of(file)
            by_content[content].append(file)

        of_content = {entry.content: entry for entry in self.slides}
        unhashed = [entry for entry in self.slides if entry.content is None]
        owners = {
            content: of_content.get(content) or _owner_of_result(copies[0], unhashed, output)
            for content, copies in by_content.items()
        }
        moved = {id(entry) for entry in owners.values() if entry}
        seen = named | set(map(_place, changed))
        entries, notes = [], []
        for content, copies in by_content.items():
            entry = owners[content]
            if entry and entry.is_at_hand and _place(entry.file) not in seen:
                copies.append(entry.file)
            # By a rule that does not depend on which came first. Programs add to the name of a copy.
            file = min(copies, key=lambda copy: (len(copy.name), copy.name))
            if entry is None:
                entry = at_path.get(_place(file))
                if entry is None or id(entry) in moved:
                    entry = Entry(file=file)
                    self.slides.append(entry)
                elif entry.state == "done":
                    notes.append(_displaced(entry))
                entry.mpp = None
            _move(entry, file, content)
            entry.sha256 = digests.get(file)
            entry.copies = [copy for copy in copies if copy != file]
            notes += [f"{copy.path} is a copy of {file.path}, and is passed over." for copy in entry.copies]
            entries.append(entry)
        # Their files now hold slides that other entries stand for.
        kept = set(map(id, entries))
        displaced = [entry for entry in self.slides if id(entry) not in kept and _place(entry.file) in seen]
        self._drop(displaced)
        of_run = [entry for entry in entries if not named.isdisjoint(map(_place, (entry.file, *entry.copies)))]
        return of_run, notes + [_displaced(entry) for entry in displaced if entry.state == "done"]

    def give_names(self, output: Path, reserved: Collection[str]) -> None:
        """Names each entry that has no name after its slide, with a tag if another slide or a user's file has that."""
        ours = {*self.leaving, *(name for entry in self.slides for name in entry.earlier_names)}
        taken = {path.name for path in output.glob("*")} - ours
        taken = {name.casefold() for name in (*taken, REPLACED, *reserved, *(entry.name for entry in self.slides))}
        for entry in (entry for entry in self.slides if not entry.name):
            name = entry.file.name
            short = name.lstrip(".").encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
            tag = str(entry.content)
            while name.casefold() in taken or not name.startswith(short) or len(name.encode()) > _MAX_NAME_BYTES + 9:
                tag = reuse_key(tag)
                name = f"{short}-{tag[:8]}"
            entry.name = name
            taken.add(name.casefold())
        self.slides.sort(key=lambda entry: entry.name)


def _displaced(entry: Entry) -> str:
    return (
        f"Warning: {entry.file.path} now holds another slide. The earlier {entry.name} leaves the tables, and its "
        f"result moves to `{REPLACED}`. To keep it, name it where it now is."
    )


def _place(file: SlideFile) -> tuple[Path, int]:
    return file.path.resolve(), file.scene


def _stamp(file: SlideFile) -> tuple[int, int] | None:
    """A slide's size and time, or None if one of its files has gone."""
    with suppress(FileNotFoundError):
        return file.size, max(path.stat().st_mtime_ns for path in file.files)
    return None


def _move(entry: Entry, file: SlideFile, content: str) -> None:
    """A slide under a new name gets a new folder, and its patient is looked up again."""
    if entry.name and file.name != entry.file.name:
        entry.earlier_names = [*entry.earlier_names, entry.name]
        entry.name, entry.patient, entry.cores = "", None, {}
    entry.file, entry.content, entry.stamp = file, content, _stamp(file)


def _owner_of_result(file: SlideFile, entries: list[Entry], output: Path) -> Entry | None:
    """The one among `entries`, whose slides have not been seen since an earlier release, whose result is of `file`."""
    namesake = None
    for entry in entries:
        if (summary := read_summary(output / entry.name)) is None:
            continue
        facts = summary.slide
        if facts.is_of(file):
            entries.remove(entry)
            return entry
        if (entry.file.name, facts.bytes) == (file.name, file.size) and not (facts.sha256 or entry.is_at_hand):
            namesake = namesake or entry
    if namesake:
        # A copy has another time. Taken for a new slide, it would count twice.
        raise file.failure(
            f"has the name and size of the earlier {namesake.name}, whose file has gone. Release 0.1.0 kept no hash "
            f"that could tell whether it is that slide. If it is, run once with --remove {namesake.name}, and then "
            "name it again. If not, rename it."
        )
    return None


def _entries_of_results(output: Path) -> list[Entry]:
    """Of two results of one slide, as a renamed slide left them, the one whose file is still there counts."""
    folders = sorted(file.parent for file in output.glob(f"[!.]*/{SUMMARY_FILE}"))
    results = {folder.name: summary for folder in folders if (summary := read_summary(folder))}
    entries: dict[str, Entry] = {}
    for name, summary in sorted(results.items(), key=lambda item: not Path(item[1].slide.path).exists()):
        identity = f"{summary.slide.sha256 or name} {summary.slide.scene}"
        first = entries.setdefault(identity, _entry_of(name, summary))
        if first.name != name:
            first.earlier_names = [*first.earlier_names, name]
    return list(entries.values())


def _entry_of(name: str, summary: SlideSummary) -> Entry:
    path, facts = Path(summary.slide.path), summary.slide
    file = next((scan for scan in find_slides([path]).slides if scan.scene_number == facts.scene), None)
    outputs = OutputOptions(**summary.settings.model_dump(include=set(OutputOptions.model_fields)))
    recorded = SlideFile(path, stem_of(path), scene_number=facts.scene)
    entry = Entry(name=name, file=file or recorded, mpp=facts.mpp, outputs=outputs)
    if file and facts.is_of(file):
        entry.content, entry.stamp = content_hash(file), _stamp(file)
    return entry
