"""Which patient each image or slide comes from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.storage.names import identifier_key
from nnunet_ext.storage.tables import read_user_table

# A table of case and patient, or the same as a mapping.
Groups = Path | Mapping[str, str]


def find_patients(
    files: Mapping[str, Sequence[str]], table: Groups | None, pattern: str | None
) -> dict[str, str] | None:
    """The patient of each key of `files`, which has the names that a table may call it. None if the user named none."""
    if table and pattern:
        raise UserError("Give either --groups or --patient-pattern, not both.")
    if table:
        return in_one_spelling(_from_table(files, table))
    return in_one_spelling(_from_pattern(files, pattern)) if pattern else None


def _from_table(files: Mapping[str, Sequence[str]], table: Groups) -> dict[str, str]:
    if isinstance(table, Path):
        source, pairs = (
            str(table),
            [(row["case"], row["patient"]) for row in read_user_table(table, ("case", "patient"))],
        )
    else:
        source, pairs = "groups", list(table.items())
    listed: dict[str, str] = {}
    for case, patient in pairs:
        earlier = listed.setdefault(identifier_key(case), patient)
        if identifier_key(earlier) != identifier_key(patient):
            raise FileError(source, f"gives {case} two patients, {earlier} and {patient}. Keep one.")
    patients = {
        name: next((listed[identifier_key(each)] for each in names if identifier_key(each) in listed), "")
        for name, names in files.items()
    }
    if missing := [name for name, patient in patients.items() if not patient]:
        raise FileError(source, f"has no row for {some_of(missing)}. Add a row with each file's name and its patient.")
    return patients


def _from_pattern(files: Iterable[str], pattern: str) -> dict[str, str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--patient-pattern {pattern} is no regular expression: {error}.") from error
    group = expression.groupindex.get("patient", min(expression.groups, 1))
    patients = {name: found[group] if (found := expression.search(name)) else "" for name in files}
    if missing := [name for name, patient in patients.items() if not patient]:
        raise UserError(f"--patient-pattern {pattern} finds no patient in {some_of(missing)}. Correct the pattern.")
    return patients


def in_one_spelling(patients: dict[str, str]) -> dict[str, str]:
    """Gives P1 and p1 one spelling: taking one patient for two would leak between folds."""
    spellings: dict[str, str] = {}
    return {name: spellings.setdefault(identifier_key(patient), patient) for name, patient in sorted(patients.items())}
