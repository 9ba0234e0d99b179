"""Where the rows of a CSV text end, and what their cells are."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator

from airflow_batch.formats.files import FileError
from airflow_batch.formats.headers import MAX_COLUMNS
from airflow_batch.formats.text import max_record_size, too_large

UNCLOSED_ADVICE = "The file may be cut off. If its quotes are plain text, set quoting to false."
_TAIL = 2048


class Dialect:
    """With `spaced`, spaces after a delimiter belong to it. Without `quoting`, a quote is plain text.

    The patterns see quotes just as the `csv` module does.
    """

    def __init__(self, delimiter: str, spaced: bool = False, quoting: bool = True) -> None:
        self.delimiter, self.spaced, self.quoting = delimiter, spaced, quoting
        mark, opening = re.escape(delimiter), (' *+"' if spaced else '"') if quoting else "(?!)"
        plain = rf"[^{mark}\r\n]*+"
        cell = rf'(?:{opening}[^"]*+(?:""[^"]*+)*+"|(?!{opening})){plain}'
        rest = rf"(?:{mark}{cell})*+(?:\r\n?+|\n)"
        rows = rf'(?:[^"]*\n|{cell}{rest})*+'
        self._row, self._rows = re.compile(cell + rest), re.compile(rows)
        self._most_cells = re.compile(f"(?:{cell}{mark}){{{MAX_COLUMNS}}}")
        self._rest_and_rows = re.compile(plain + rest + rows)
        # A lone quote that does not start a cell either closes one or is plain text. No quote is open after it.
        self._landmark = re.compile(rf'"(?<=[^{mark}\r\n" ]")(?=[^"])')

    def end_after_landmark(self, text: str, start: int = 0) -> int | None:
        """Where the last whole row ends, if the text from `start` tells that without knowing what came before."""
        if not self.quoting:
            return text.rfind("\n") + 1 or None
        landmark = self._landmark.search(text, start)
        found = landmark and self._rest_and_rows.match(text, landmark.end())
        return found.end() if found else None

    def end_of_rows(self, text: str) -> int:
        """Where the last whole row ends, in whole lines that start with a row."""
        if not self.quoting or (last_quote := text.rfind('"')) < 0:
            return len(text)
        end = self.end_after_landmark(text, max(last_quote - _TAIL, 0))
        return end or self._rows.match(text).end()  # type: ignore[union-attr]

    def whole_rows(self, blocks: Iterable[str], place: Callable[[], str]) -> Iterator[str]:
        """Blocks of whole lines as blocks of whole rows. `place` tells where the first row not yet yielded is."""
        held: list[str] = []
        size, next_try, limit = 0, 0, max_record_size()
        for block in blocks:
            held.append(block)
            size += len(block)
            if size >= next_try:
                end = self.end_of_rows(text := "".join(held))
                if end:
                    yield text[:end]
                held, size = [text[end:]] if end < size else [], size - end
                if size > limit:
                    raise too_large(place(), "A quote in that row may never be closed. ")
                next_try = min(size * 2, limit + 1)  # Doubling keeps the work on a long row linear.
        if end := self.end_of_rows(text := "".join(held)):
            yield text[:end]
        if end < size:
            raise FileError(f"{place()}: a quote in this row is never closed. {UNCLOSED_ADVICE}")

    def row_texts(self, text: str) -> Iterator[str]:
        """Each of the whole rows that a text starts with, with its line end."""
        position = 0
        while row := self._row.match(text, position):
            yield row[0]
            position = row.end()

    def parse_row(self, text: str, strict: bool = True) -> list[str]:
        """The cells of one row, up to one more than a table may have."""
        too_wide = self._most_cells.match(text)
        return self.parse(too_wide[0] if too_wide else text, strict)[0]

    def parse(self, text: str, strict: bool = True) -> list[list[str]]:
        """The cells of whole rows. If `strict`, raises `csv.Error` for text after a closing quote."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * max_record_size()))
        lines = io.StringIO(text, newline="")
        quote = '"' if self.quoting else None
        rows = csv.reader(lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=self.spaced, strict=strict)
        return list(rows)

    def plain_columns(self, text: str, width: int) -> list[list[str]] | None:
        """The columns, without making a list for each row, if nothing is quoted and each row has `width` cells."""
        if self.quoting and '"' in text:
            return None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Each line end becomes a cell of its own, which must then come at regular steps.
        marked = text.replace("\n", f"{self.delimiter}\n{self.delimiter}")
        count, step = (len(marked) - len(text)) // 2, width + 1
        cells = marked.split(self.delimiter, count * step)
        if cells.pop() or len(cells) != count * step or cells[width::step].count("\n") != count:
            return None
        columns = [cells[index::step] for index in range(width)]
        return [[cell.lstrip(" ") for cell in column] for column in columns] if self.spaced else columns
