"""Finds the header of a table among its first rows, and names the columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from unicodedata import normalize

from airflow_batch.errors import LimitError, did_you_mean, plural
from airflow_batch.formats.cells import CURRENCY_SIGN
from airflow_batch.formats.files import FileError
from airflow_batch.formats.options import ReadOptions
from airflow_batch.values import preview

SAMPLE_ROWS = 100
"""How many rows, not counting blank ones, are looked at to find the header and the separator."""
MAX_COLUMNS = 16_384

Rows = Sequence[Sequence[str]]
Names = list[str | None]
"""Each column's key in a record. None: a column that has neither a name nor values."""

AMOUNT = re.compile(rf"[-+(\u2212]?(?:{CURRENCY_SIGN}\s*[-(]?)?\d[\d.,' ]*+(?:\s?{CURRENCY_SIGN})?[-)]?")
_DAY = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T]\d\d?:\d\d.*)?")
_NO_HEADER = "If the file has no header, set header to false and name its columns, in order, in columns."


def is_blank(row: Sequence[str]) -> bool:
    return not "".join(row).strip()


def are_field_names(names: Collection[str]) -> bool:
    """Whether a struct of msgspec can have these keys. It refuses those that JSON must escape."""
    return not re.search(r'["\\\x00-\x1f]', "".join(names))


def best_header(rows: Rows, declared: Collection[str]) -> tuple[int, list[str]]:
    """The index of the first row that has the most declared columns, and the columns that it lacks."""

    def lacking(row: Sequence[str]) -> list[str]:
        present = set(map(_folded, row)) if declared else ()
        return [name for name in declared if _folded(name) not in present]

    return min(enumerate(map(lacking, rows)), key=lambda found: len(found[1]), default=(0, list(declared)))


def find_header(rows: Rows, options: ReadOptions, path: str) -> tuple[int, Names]:
    """How many of these rows, which are not blank, come before the records, and the names of the columns."""
    if options.header is False:
        return 0, list(options.required)
    index, missing = best_header(rows, options.required)
    if missing and not rows:
        raise FileError(f"{path} is empty, so it has no header with the declared columns {', '.join(missing)}.")
    if not rows:
        return 0, []
    header, body = [cell.strip() for cell in rows[index]], rows[index + 1 :]
    if len(header) > MAX_COLUMNS:
        raise LimitError(f"{path} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    is_suspect = options.header is None and _holds_values(header, body)
    if missing:
        hint = did_you_mean(missing[0], header)
        hint = hint if hint.endswith("?") else _NO_HEADER if is_suspect else ""
        raise FileError(
            f"{path} lacks the declared {plural('column', len(missing))} {', '.join(map(repr, missing))}. "
            f"Its header seems to be {preview(header, 300)}. {hint}".strip()
        )
    if is_suspect and not options.required:
        raise FileError(
            f"{path}: the first row, {preview(header)}, holds amounts or dates, so it may be a record and no header. "
            f"{_NO_HEADER} If that row is its header, set header to true. See docs/files.md."
        )
    return index + 1, _names(header, body, options.columns or (), path)


def title_error(path: str, row: Sequence[str]) -> FileError:
    return FileError(
        f"{path}: the first row, {preview(list(row))}, does not name every column, so it may be a title. "
        "Declare columns, by which the header is found. See docs/files.md."
    )


def _holds_values(header: Sequence[str], body: Rows) -> bool:
    """Whether a first row seems to be a record. Years, a run of 1, 2, 3, and a series of days also name columns."""
    cells = [cell.strip() for cell in header]
    days = [index for index, cell in enumerate(cells) if _DAY.fullmatch(cell)]
    if any(_DAY.fullmatch(row[index].strip()) for row in body[:5] for index in days if index < len(row)):
        return True
    amounts = [cell for cell in cells if AMOUNT.fullmatch(cell) and not _DAY.fullmatch(cell)]
    if all(re.fullmatch(r"(?:19|20)\d\d", cell) for cell in amounts):
        return False
    start = 0 if amounts[0] == "0" else 1
    is_run = len(amounts) > 1 and amounts == list(map(str, range(start, start + len(amounts))))
    return not (is_run and (start == 0 or len(amounts) < len(cells)))


def _names(header: Sequence[str], body: Rows, declared: Collection[str], path: str) -> Names:
    spellings = {_folded(name): name for name in declared}
    names: Names = [
        cell.strip() if cell.strip() in declared else spellings.get(_folded(cell), cell.strip() or None)
        for cell in header
    ]
    for index, name in enumerate(names):
        if name is None and any(row[index].strip() for row in body if len(row) == len(header)):
            # Data frames are saved with an unnamed first column. Any other gap suggests that this is no header.
            if index and not declared:
                raise title_error(path, header)
            names[index] = f"column_{index + 1}"
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise FileError(f"{path}: the header repeats the column {name!r}, so one of them would be lost.")
    return names


def _folded(name: str) -> str:
    return " ".join(normalize("NFC", name).casefold().split())
