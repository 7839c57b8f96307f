"""Which patient each image or slide comes from."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.slides.inputs import SLIDE_SUFFIXES
from nnunet_ext.storage.names import identifier_key
from nnunet_ext.storage.pairing import stem_of
from nnunet_ext.storage.tables import is_missing, read_user_table

# A table of case and patient, or the same as a mapping.
Groups = Path | Mapping[str, str]

_PLACEHOLDER = re.compile(
    r"[\W_]*(|none|nil|unknown|unk|missing|empty|blank|tbd|n[./]d|(un|not[ _-]?)"
    r"(available|applicable|assigned|specified|defined|known|reported|recorded|provided))[\W_]*",
    re.IGNORECASE,
)
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?e[+-]\d+", re.IGNORECASE)
# In the letter case that spreadsheets write, since MAR-01 may be a site's first patient.
_MONTH = "(Jan|Feb|Mar|Mrz|Mär|Apr|May|Mai|Jun|Jul|Aug|Sept?|Oct|Okt|Nov|Dec|Dez)"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR = r"(19|20)\d\d"
_DATE = re.compile(
    rf"({_DAY}[-. ]+{_MONTH}([-. ]\d{{2,4}})?|{_MONTH}[-. ]\d{{2,4}}"
    rf"|{_DAY}/{_DAY}/\d\d|{_DAY}[-./]{_DAY}[-./]{_YEAR}|{_YEAR}[-/](0[1-9]|1[0-2])[-/](0[1-9]|[12]\d|3[01]))"
    r"([ T]\d\d?:[\d:]+)?"
)


def find_patients(
    files: Mapping[str, Sequence[str]], table: Groups | None, pattern: str | None
) -> dict[str, str] | None:
    """The patient of each key of `files`, which has the names that a table may call it. None if the user named none."""
    if table and pattern:
        raise UserError("Give either --groups or --patient-pattern, not both.")
    if table is not None:
        return in_one_spelling(_from_table(files, table))
    return in_one_spelling(_from_pattern(files, pattern)) if pattern else None


def patients_where_named(slides: Iterable[str], table: Groups | None, pattern: str | None) -> dict[str, str]:
    """The patient of those `slides` that the table or the pattern names. Their files need not be at hand."""
    if table is None:
        return _matches(slides, pattern) if pattern else {}
    source, listed = _read_groups(table)
    files = {Path(case): patient for case, patient in listed.items() if Path(case).suffix in SLIDE_SUFFIXES}
    by_stem = {identifier_key(stem_of(file)): patient for file, patient in files.items()} | listed
    patients = {slide: by_stem[identifier_key(slide)] for slide in slides if by_stem.get(identifier_key(slide))}
    refuse_false_patients(source, patients)
    return patients


def _read_groups(table: Groups) -> tuple[str, dict[str, str]]:
    """What messages call the table, and each row's patient by the key of its case."""
    if isinstance(table, Path):
        source = str(table)
        pairs = [(row["case"], row["patient"]) for row in read_user_table(table, ("case", "patient"))]
    else:
        source, pairs = "groups", list(table.items())
    listed: dict[str, str] = {}
    for case, patient in pairs:
        earlier = listed.setdefault(identifier_key(case), patient)
        if identifier_key(earlier) != identifier_key(patient):
            raise FileError(source, f"gives {case} two patients, {earlier} and {patient}. Keep one.")
    return source, listed


def _from_table(files: Mapping[str, Sequence[str]], table: Groups) -> dict[str, str]:
    source, listed = _read_groups(table)
    patients = {
        name: next((listed[key] for key in map(identifier_key, names) if key in listed), "")
        for name, names in files.items()
    }
    if missing := [name for name, patient in patients.items() if not patient]:
        raise FileError(source, f"has no row for {some_of(missing)}. Add a row with each file's name and its patient.")
    refuse_false_patients(source, patients)
    return patients


def refuse_false_patients(source: Path | str, patients: Mapping[str, str]) -> None:
    """Refuses cells that name nobody, since all files that share one would become a single patient."""
    if unknown := {name: patient for name, patient in patients.items() if _names_nobody(patient)}:
        raise FileError(
            source,
            f"names no patient for {_listed(unknown)}. Fill in each one's patient. A file that shares its patient "
            "with no other can have any name of its own.",
        )
    mangled = {
        name: patient
        for name, patient in patients.items()
        if _SCIENTIFIC.fullmatch(patient.strip()) or _DATE.fullmatch(patient.strip())
    }
    if mangled:
        raise FileError(
            source,
            f"has a rounded number or a date as the patient of {_listed(mangled)}. Spreadsheets do that to IDs, and "
            "different ones become equal. Enter them again in a column of text, or put a letter before each.",
        )


def _names_nobody(patient: str) -> bool:
    return is_missing(patient) or bool(_PLACEHOLDER.fullmatch(patient))


def _listed(patients: Mapping[str, str]) -> str:
    return some_of(f"{name} ({patient!r})" for name, patient in patients.items())


def _matches(files: Iterable[str], pattern: str) -> dict[str, str]:
    expression = re.compile(pattern)
    group = expression.groupindex.get("patient", min(expression.groups, 1))
    return {name: found[group] for name in files if (found := expression.search(name)) and found[group]}


def _from_pattern(files: Collection[str], pattern: str) -> dict[str, str]:
    patients = _matches(files, pattern)
    if missing := [name for name in files if name not in patients]:
        raise UserError(f"--patient-pattern {pattern} finds no patient in {some_of(missing)}. Correct the pattern.")
    if unknown := {name: patient for name, patient in patients.items() if _names_nobody(patient)}:
        raise UserError(
            f"--patient-pattern {pattern} finds no patient in {_listed(unknown)}. Rename them, or give --groups."
        )
    return patients


def in_one_spelling(patients: dict[str, str]) -> dict[str, str]:
    """Gives P1 and p1 one spelling: taking one patient for two would leak between folds."""
    spellings: dict[str, str] = {}
    return {name: spellings.setdefault(identifier_key(patient), patient) for name, patient in sorted(patients.items())}
