"""Sorts, thins out, joins and aggregates with keys that are Arrow columns of one type, which DuckDB compares itself.

This is a shortcut for the common case, and reports no mistakes. Where it cannot be sure of the result, it raises
`UnsuitedError`, and the general code in the other modules does the work.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch.expressions.arithmetic import EXACT, UNROUNDED
from airflow_batch.expressions.streams import Array
from airflow_batch.expressions.sums import finish_average, finish_sum
from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch
from airflow_batch.lists.parts import Part, lines_in, parts_of
from airflow_batch.services.spilling.items import ItemKey, UnsuitedError
from airflow_batch.services.spilling.joining import Joiner
from airflow_batch.services.spilling.queries import ArrowStream, query_batches, split_lines
from airflow_batch.services.spilling.scratch import spill_memory
from airflow_batch.services.spilling.typed_keys import MILLION, KeyReader, for_equality, for_order, for_output, summands

_WIDEST_ROW = 512
"""DuckDB merges 122,880 rows at a time however wide they are."""
_ROWS_PER_BATCH = 16_384


def sort(items: Array, by: Sequence[tuple[ItemKey, bool]]) -> Generator[Part, None, None]:
    reader, schema = KeyReader(items, [key for key, _ in by]), _common_schema(items)

    def columns(part: Part) -> list[Any]:
        keys = [for_order(column) for columns in reader.columns(part) for column in columns]
        if schema is None or isinstance(part, bytes):
            return [*keys, _narrow_lines(part)]
        if part.arrow.nbytes > _WIDEST_ROW * len(part):
            raise UnsuitedError
        return [*keys, *map(_as_type, part.arrow.columns, schema.types)]

    directions = [descending for key, descending in by for _ in range(key.width)]
    order = "".join(f"c{n} {'DESC' if descending else 'ASC'} NULLS LAST, " for n, descending in enumerate(directions))
    payload = _names(len(directions), len(directions) + (1 if schema is None else len(schema)))
    for rows in _query(f"SELECT {payload} FROM items ORDER BY {order}position", items=_stream(items, columns)):
        if schema is None:
            yield arrays.content(pc.binary_join_element_wise(rows.column(0), b"", b"\n"))
        else:
            yield ColumnBatch.of(schema.names, list(map(_as_type, rows.columns, schema.types)))


def distinct(items: Array, key: ItemKey, rank: ItemKey | None, descending: bool) -> Generator[Part, None, None]:
    if rank and rank.width > 1:
        raise UnsuitedError
    reader = KeyReader(items, [key, rank] if rank else [key])

    def columns(part: Part) -> list[Any]:
        keys, *ranks = reader.columns(part)
        return [*map(for_equality, keys), *map(for_order, chain.from_iterable(ranks))]

    # Items whose key is null are all kept, so each is a group of its own.
    group = _names(0, key.width) + ("" if key.is_list else ", CASE WHEN c0 IS NULL THEN position END")
    if rank:
        order = f"c{key.width} {'DESC' if descending else 'ASC'} NULLS LAST, position"
        chosen = f"SELECT position FROM items QUALIFY row_number() OVER (PARTITION BY {group} ORDER BY {order}) = 1"
    else:
        chosen = f"SELECT {'max' if descending else 'min'}(position) FROM items GROUP BY {group}"
    with closing(_query(f"{chosen} ORDER BY 1", items=_stream(items, columns))) as results:
        kept, start = _Cursor(results), 0
        for part in parts_of(items):
            rows = arrays.split(part) if isinstance(part, bytes) else part.arrow
            stop = start + len(rows)
            rows, start = rows.take(pc.subtract(kept.below(stop), start)), stop
            if isinstance(part, bytes):
                yield arrays.content(pc.binary_join_element_wise(rows, b"", b"\n"))
            else:
                yield ColumnBatch(rows)


def join(
    joiner: Joiner, left: Array, left_key: ItemKey, right: Array, right_key: ItemKey
) -> Generator[Part, None, None]:
    if joiner.many or (left_key.width, left_key.is_list) != (right_key.width, right_key.is_list):
        raise UnsuitedError
    ours, theirs, keys = KeyReader(left, [left_key]), KeyReader(right, [right_key]), _names(0, left_key.width)
    wanted = _stream(left, lambda part: list(map(for_equality, ours.columns(part)[0])))
    types = wanted.schema.types[:-1]

    def right_keys(part: Part) -> list[Any]:
        return list(map(_as_key, map(for_equality, theirs.columns(part)[0]), types))

    known = _stream(right, right_keys, types)
    if joiner.how == "anti":
        source, matches = f"(SELECT DISTINCT {keys}, '1'::BLOB AS c{len(types)} FROM matches)", known
    else:
        not_null = " AND ".join(f"c{n} IS NOT NULL" for n in range(len(types)))
        if list(
            _query(f"SELECT 1 FROM known WHERE {not_null} GROUP BY {keys} HAVING count(*) > 1 LIMIT 1", known=known)
        ):
            raise UnsuitedError
        source = "matches"
        matches = _stream(right, lambda part: [*right_keys(part), _narrow_lines(part)], [*types, arrays.JSON])
    sql = f"SELECT m.c{len(types)} FROM wanted LEFT JOIN {source} AS m USING ({keys}) ORDER BY wanted.position"
    with closing(_query(sql, wanted=wanted, matches=matches)) as results:
        cursor = _Cursor(results)
        for part in parts_of(left):
            if isinstance(part, bytes):
                lines = split_lines(part)
                yield joiner.joined(lines, cursor.take(len(lines)).fill_null(b"").to_pylist(), left_key)
            else:
                yield _joined(joiner, part, cursor.take(len(part)))


def _joined(joiner: Joiner, batch: ColumnBatch, found: Any) -> ColumnBatch:
    if joiner.how == "anti":
        return batch.filter(found.is_null())
    batch = (batch.respelt() if joiner.name in batch.names else batch).with_column(joiner.name, found)
    return batch.filter(found.is_valid()) if joiner.how == "inner" else batch


def aggregate(
    items: Array, names: list[str], keys: list[ItemKey], metrics: list[tuple[str, ItemKey | None]]
) -> Generator[Part, None, None]:
    """`names` are those of the keys and then of the metrics, each of which is a function and what it is applied to."""
    operands = list(dict.fromkeys(operand for _, operand in metrics if operand))
    if any(each.is_list for each in (*keys, *operands)):
        raise UnsuitedError
    reader, sizes = KeyReader(items, [*keys, *operands], checks=False), dict.fromkeys(operands, 0.0)
    # What DuckDB is given of an operand depends on the function. A sum and an average share theirs.
    needs = list(dict.fromkeys((operand, function.replace("avg", "sum")) for function, operand in metrics if operand))

    def columns(part: Part) -> list[Any]:
        found = {key: column for key, (column,) in zip([*keys, *operands], reader.columns(part), strict=True)}
        given = [for_output(found[key]) for key in keys]
        for operand, function in needs:
            if function == "sum":
                given += (halves := summands(found[operand]))
                sizes[operand] += sum(pc.sum(pc.abs(each.cast(pa.float64(), False))).as_py() or 0 for each in halves)
                if sizes[operand] > 2**62:
                    raise UnsuitedError
            else:
                given.append(_operand_of(function, found[operand]))
        return given

    selected, place, places = [f"c{n}" for n in range(len(keys))], len(keys), {}
    for operand, function in needs:
        places[operand, function] = len(selected)
        if function == "sum":
            whole, rest = f"c{place}", f"c{place + 1}"
            selected += [
                f"count({whole}) + count({rest})",
                f"coalesce(sum({whole}), 0)::BIGINT",
                f"sum({rest})::BIGINT",
            ]
        else:
            selected.append(f"count(DISTINCT c{place})" if function == "count_distinct" else f"{function}(c{place})")
        place += 2 if function == "sum" else 1
    groups = f"GROUP BY {_names(0, len(keys))} ORDER BY min(position)" if keys else ""
    stream = _stream(items, columns)
    for rows in _query(f"SELECT {', '.join([*selected, 'count(*)'])} FROM items {groups}", items=stream):
        results = rows.columns[: len(keys)]
        for function, argument in metrics:
            place = places[argument, function.replace("avg", "sum")] if argument else -1
            is_total = function in ("sum", "avg")
            results.append(_finished(function, *rows.columns[place : place + 3]) if is_total else rows.columns[place])
        yield ColumnBatch.of(names, list(map(_in_utc, results))).respelt()


def _operand_of(function: str, column: Any) -> Any:
    if function in ("count", "count_distinct"):
        return for_equality(column)
    column = for_output(column)
    may_be_times = column.type == pa.string() and b":" in arrays.content(column)
    if may_be_times or column.type == pa.bool_():
        raise UnsuitedError
    return column


def _finished(function: str, counts: Any, wholes: Any, millionths: Any) -> Any:
    """The sums or the averages of groups, from the sums of their integers and of their other numbers."""
    if function == "sum" and millionths.null_count == len(millionths):
        return wholes
    results: list[Any] = []
    for count, whole, rest in zip(*map(arrays.values_of, (counts, wholes, millionths)), strict=True):
        if rest is None:
            results.append(whole if function == "sum" else whole / count if count else None)
        elif abs(total := whole * MILLION + rest) < EXACT:
            results.append(total / (MILLION if function == "sum" else MILLION * count))
        else:
            finish = finish_sum if function == "sum" else finish_average
            results.append(finish([count, str(Decimal(total).scaleb(-6, UNROUNDED))]))
    return arrays.array_of(results)


def _common_schema(items: Array) -> Any:
    """The schema that holds every batch, or None unless the list is made of batches that have the same keys."""
    names, types = None, list[set[Any]]()
    for part in parts_of(items):
        if isinstance(part, bytes) or names not in (None, part.names):
            return None
        names, types = part.names, types or [set() for _ in part.names]
        for seen, kind in zip(types, part.arrow.schema.types, strict=True):
            seen.add(kind)
    found = [seen - {pa.null()} for seen in types]
    common = [seen.pop() if len(seen) == 1 else arrays.JSON for seen in found]
    # DuckDB has no decimal of more than 38 digits.
    common = [arrays.JSON if pa.types.is_decimal(k) and not pa.types.is_decimal128(k) else k for k in common]
    return pa.schema(zip(names or (), common, strict=True))


def _as_type(column: Any, kind: Any) -> Any:
    """A column as its type in the common schema."""
    if kind == arrays.JSON != column.type:
        return arrays.json_texts(column).view(kind)
    return column if column.type == kind else column.cast(kind)


def _as_key(column: Any, kind: Any) -> Any:
    """A key's column as the type that its first one had."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    raise UnsuitedError


def _in_utc(column: Any) -> Any:
    """DuckDB labels an instant with the machine's zone."""
    return column.cast(pa.timestamp("us", "UTC")) if getattr(column.type, "tz", None) else column


def _narrow_lines(part: Part) -> Any:
    lines = arrays.split(data := lines_in(part))
    if len(data) > _WIDEST_ROW * len(lines):
        raise UnsuitedError
    return lines


def _names(start: int, stop: int) -> str:
    return ", ".join(f"c{number}" for number in range(start, stop))


def _stream(items: Array, columns_of: Callable[[Part], list[Any]], types: list[Any] | None = None) -> ArrowStream:
    """A table with the columns `c0`, `c1` and so on, and `position`. By default, the first part sets their types."""
    if types is None:
        types = [column.type for column in columns_of(next(parts_of(items)))]
        types = [pa.string() if kind == pa.null() else kind for kind in types]
    schema = pa.schema([*((f"c{number}", kind) for number, kind in enumerate(types)), ("position", pa.int64())])

    def batches() -> Iterator[Any]:
        position = 0
        for part in parts_of(items):
            count = part.count(b"\n") if isinstance(part, bytes) else len(part)
            columns = map(_as_key, columns_of(part), types)
            yield pa.record_batch([*columns, pa.arange(position, position := position + count)], schema)

    return ArrowStream(schema, batches)


def _query(sql: str, **streams: ArrowStream) -> Generator[Any, None, None]:
    return query_batches(sql, streams, spill_memory(), _ROWS_PER_BATCH)


class _Cursor:
    """Hands out the values of a query's one column, in arrays of any length."""

    def __init__(self, results: Iterator[Any]) -> None:
        self._results, self._held = results, next(results).column(0)

    def take(self, count: int) -> Any:
        while len(self._held) < count and self._fetch():
            pass
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def below(self, limit: int) -> Any:
        """The next values that are less than the limit. They must ascend."""
        while not (len(self._held) and self._held[-1].as_py() >= limit) and self._fetch():
            pass
        return self.take(pc.less(self._held, limit).true_count)

    def _fetch(self) -> bool:
        if (rows := next(self._results, None)) is not None:
            self._held = pa.concat_arrays([self._held, rows.column(0)])
        return rows is not None
