"""The start of a value of any size, as text: a browser would round the big integers in JSON."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import UNSET, Struct, structs

from airflow_batch.engine.search.records import Record
from airflow_batch.values import LazyList, encode

_ROWS, _COLUMNS = 20, 60
_CELL_WIDTH, _ITEM_WIDTH, _JSON_WIDTH = 200, 2_000, 20_000


class Preview(Struct, omit_defaults=True):
    count: int | None = None
    """Of a list's items."""
    columns: list[str] | None = None
    rows: list[list[str]] | None = None
    """A list of objects is shown as a table, and any other value as `json`."""
    json: str | None = None
    is_whole: bool = False


def preview_of(value: Any) -> Preview:
    count = len(value) if isinstance(value, list | LazyList) else None
    if count and (table := _table(value, count)):
        return table
    pieces = _Pieces(_JSON_WIDTH, _ROWS)
    text = _cut(pieces.of(value, "\n"), _JSON_WIDTH)
    return Preview(count, json=text, is_whole=len(text) <= _JSON_WIDTH and not pieces.left_items_out)


def record_preview(record: Record) -> dict[str, Any]:
    """One flat object, as an entry of `failures` is."""
    members: dict[str, Any] = structs.asdict(record) | {"item": item_text(record.item)}
    members["result"] = None if record.result is UNSET else item_text(record.result)
    members |= members.pop("error") or {}
    members["way"] = list(map(record_preview, record.way)) or None
    if first := record.first_nested_failure:
        members["first_nested_failure"] = first | {"item": item_text(first["item"])}
    return {name: value for name, value in members.items() if value is not None}


def item_text(item: Any, width: int = _ITEM_WIDTH) -> str:
    """On one line, and a string as it is."""
    return _cut([item[: width + 1]] if isinstance(item, str) else _Pieces(width, width).of(item, ""), width)


def _table(items: Iterable[Any], count: int) -> Preview | None:
    rows, is_whole = [], count <= _ROWS
    for item in islice(items, _ROWS):  # One at a time, as each may be megabytes.
        if not (isinstance(item, dict) and 0 < len(item) <= _COLUMNS and max(map(len, item)) <= _CELL_WIDTH):
            return None
        rows.append({key: item_text(member, _CELL_WIDTH) for key, member in item.items()})
        is_whole = is_whole and max(map(len, rows[-1].values())) <= _CELL_WIDTH
    if len(columns := list(dict.fromkeys(chain.from_iterable(rows)))) > _COLUMNS:
        return None
    return Preview(count, columns, [[row.get(name, "") for name in columns] for row in rows], is_whole=is_whole)


def _cut(pieces: Iterable[str], width: int) -> str:
    text = ""
    for piece in pieces:
        if len(text := text + piece) > width:
            return f"{text[:width]}…"
    return text


class _Pieces:
    """JSON that is written only as far as it is read, with no list beyond its first `items`."""

    def __init__(self, width: int, items: int) -> None:
        self._width, self._items = width, items
        self.left_items_out = False

    def of(self, value: Any, margin: str) -> Iterator[str]:
        """`margin` starts a new line at the value's depth. An empty one makes it compact."""
        inner = margin and f"{margin}  "
        comma, colon = f",{inner}", ": " if margin else ":"
        if isinstance(value, dict) and value:
            for position, (key, member) in enumerate(value.items()):
                yield f"{comma if position else '{' + inner}{self._scalar(key)}{colon}"
                yield from self.of(member, inner)
            yield margin + "}"
        elif isinstance(value, list | LazyList) and value:
            for position, member in enumerate(islice(value, self._items)):
                yield comma if position else f"[{inner}"
                yield from self.of(member, inner)
            if len(value) > self._items:
                self.left_items_out = True
                yield f"{comma}… {len(value) - self._items:,} more"
            yield margin + "]"
        else:
            yield self._scalar(value)

    def _scalar(self, value: Any) -> str:
        return encode(value[: self._width] if isinstance(value, str) else value).decode()
