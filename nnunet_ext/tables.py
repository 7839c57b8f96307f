"""CSV tables: the ones that users save from spreadsheets, and ours, which spreadsheets may open."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.files import read_text, write_text

# A spreadsheet runs a cell that starts so. The apostrophe itself is here to make escaping reversible.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "'")


def read_user_table(path: Path, columns: Sequence[str]) -> list[dict[str, str]]:
    """The rows below the header that names `columns`, with trimmed cells and lower-case column names."""
    text = read_text(path)
    for separator in ",;\t|":
        try:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise FileError(path, f"is not a CSV file ({error}). Save it as CSV.") from error
        for position, row in enumerate(rows):
            header = [cell.casefold() for cell in row]
            if set(columns) <= set(header):
                return _records(path, header, rows[position + 1 :], columns)
    raise FileError(path, f"has no header row with the columns {', '.join(columns)}. Add that row.")


def _records(path: Path, header: list[str], rows: list[list[str]], columns: Sequence[str]) -> list[dict[str, str]]:
    for column in columns:
        if header.count(column) > 1:
            raise FileError(path, f"has two columns named '{column}'. Remove one.")
    records = []
    for row in filter(any, rows):
        if any(row[len(header) :]):
            raise FileError(path, f"the row {row} has more cells than the header. Quote cells that hold commas.")
        record = dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
        for column in columns:
            if "\n" in record[column]:
                raise FileError(path, f"has a line break in the cell {record[column][:40]!r}. Close its quotes.")
            if not record[column]:
                raise FileError(path, f"the row {row} has no '{column}'. Fill it in or remove the row.")
        records.append(record)
    return records


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def read_table(path: Path) -> list[dict[str, str]]:
    """Reads what `write_table` wrote."""
    rows = csv.DictReader(io.StringIO(read_text(path)), restval="")
    return [{column: cell.removeprefix("'") for column, cell in row.items()} for row in rows]


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_NEEDS_APOSTROPHE) else cell
