"""The one place that decides each slide's resolution, from what its file records and what the user says."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.runtime.progress import track
from nnunet_ext.slides.geometry import Resolution, parse_resolution, plausible
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.names import identifier_key
from nnunet_ext.storage.tables import read_user_table

# People round: 0.226 is called 0.25.
_AGREEMENT = 0.12
# One resolution for all slides, or one by name: in a table or a mapping.
Override = Resolution | Path | Mapping[str, Resolution]


@dataclass(frozen=True)
class StatedResolution:
    """What is said of the slides' resolution, beside what their files record.

    `override` beats the files: for all, or by slide from a table. `fill` is for those that record none.
    `assumed` is a last resort that the user did not state, such as a cohort's published resolution.
    """

    override: Override | None = None
    fill: Resolution | None = None
    assumed: Resolution | None = None


@dataclass
class Resolutions:
    """Each slide's level-0 resolution, or its failure. `notes` name the slides where it is not their file's."""

    of: dict[SlideFile, Resolution] = field(default_factory=dict)
    failures: list[FileError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def decide_resolutions(
    slides: Sequence[SlideFile],
    stated: StatedResolution,
    annotated: Mapping[SlideFile, Resolution] | None = None,
    option: str = "--slide-mpp",
    also_known: Iterable[str] = (),
) -> Resolutions:
    """The resolution of each slide, or why it has none.

    `annotated` is what annotation files record, for slides that do not. `option` is how a user fills in one.
    `also_known` has every name of the cohort's other slides, such as skipped ones, which a table may list too.
    """
    if isinstance(stated.override, Resolution) and stated.fill:
        raise UserError("Give either --slide-mpp or --override-mpp for all slides, not both.")
    overrides, notes = _overrides(slides, stated.override, also_known)
    decided = Resolutions(notes=notes)
    recorded: dict[SlideFile, Resolution] = {}
    missing: dict[SlideFile, Resolution | None] = {}
    for slide in track(slides, "Opening slides"):
        try:
            with slide.open() as opened:
                tag = opened.recorded_resolution
        except FileError as problem:
            decided.failures.append(problem)
            continue
        if slide in overrides:
            decided.of[slide] = overrides[slide]
        elif known := plausible(tag) or (annotated or {}).get(slide):
            decided.of[slide] = recorded[slide] = known
        else:
            missing[slide] = tag

    if overrides and not isinstance(stated.override, Resolution):
        decided.notes.append(f"--override-mpp gives the resolution of {_listed(overrides)}.")
    if stand_in := stated.fill or stated.assumed:
        decided.of |= dict.fromkeys(missing, stand_in)
        if missing:
            decided.notes.append(f"Taken to be at {stand_in}, since they record no resolution: {_listed(missing)}.")
        elif stated.fill:
            _refuse_contradiction(recorded, stated.fill)
    else:
        for slide, tag in missing.items():
            found = f"an absurd resolution, {tag}" if tag else "no resolution"
            fix = f"Give it in micrometres per pixel with {option} (about 0.25 at 40x, 0.5 at 20x)."
            decided.failures.append(slide.failure(f"records {found}. {fix}"))
    return decided


def _listed(slides: Mapping[SlideFile, object]) -> str:
    return some_of((slide.name for slide in slides), 50)


def _refuse_contradiction(recorded: Mapping[SlideFile, Resolution], given: Resolution) -> None:
    """The user meant something by the option, and no slide would use it."""
    differing = [
        f"{slide.path.name} records {tag}"
        for slide, tag in recorded.items()
        if any(abs(own / stated - 1) > _AGREEMENT for own, stated in zip(tag, given, strict=True))
    ]
    if differing:
        raise UserError(
            f"--slide-mpp gives {given}, but {some_of(differing, 4)}, and no slide lacks a resolution. "
            "If the files are wrong, give --override-mpp in its place. If they are right, leave it out."
        )


def _read_overrides(table: Path) -> list[tuple[str, Resolution]]:
    return [
        # No resolution is in the thousands, so a comma is a decimal one.
        (row["case"], parse_resolution(row["mpp"].replace(",", "."), f"{table}, row {row['case']}:"))
        for row in read_user_table(table, ("case", "mpp"))
    ]


def _overrides(
    slides: Sequence[SlideFile], override: Override | None, also_known: Iterable[str]
) -> tuple[dict[SlideFile, Resolution], list[str]]:
    """The resolution of each slide that `override` covers, and a note on the rows that match no slide."""
    if override is None:
        return {}, []
    if isinstance(override, Resolution):
        return dict.fromkeys(slides, override), []
    source = str(override) if isinstance(override, Path) else "--override-mpp"
    rows = _read_overrides(override) if isinstance(override, Path) else list(override.items())
    if not rows:
        raise FileError(source, "lists no slide. Add a row for each slide whose resolution is wrong, or leave it out.")
    listed: dict[str, Resolution] = {}
    for name, resolution in rows:
        if listed.setdefault(identifier_key(name), resolution) != resolution:
            raise FileError(source, f"gives {name} two resolutions. Keep one.")
    overrides = {}
    for slide in slides:
        if keys := [key for key in map(identifier_key, slide.names) if key in listed]:
            overrides[slide] = listed[keys[0]]
            # A scene's own row may differ from its file's.
            if slide.scene_number is None and len({listed[key] for key in keys}) > 1:
                raise FileError(source, f"gives {slide.name} two resolutions. Keep one.")

    known = set(map(identifier_key, [*also_known, *(name for slide in slides for name in slide.names)]))
    stray = [name for name, _ in rows if identifier_key(name) not in known]
    if not stray:
        return overrides, []
    # A stray row may be a misspelling of any slide that has none.
    if without_row := [slide.name for slide in slides if slide not in overrides]:
        raise FileError(
            source,
            f"has rows that match no slide ({some_of(stray)}), and no row for {some_of(without_row)}. Correct the "
            "names. If those rows are for other slides, remove them, or give every slide here a row too.",
        )
    return overrides, [f"These rows of {source} match no slide and were not used: {some_of(stray)}."]
