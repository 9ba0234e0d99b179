"""Runs a filter's condition over the columns that it names."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree
from airflow_batch.expressions.fields import fields_read
from airflow_batch.expressions.pushdown import per_block
from airflow_batch.lists.batches import ColumnBatch

_Test = Callable[[ColumnBatch], Any]
_CONNECTIVES = {"and": pc.and_, "or": pc.or_, "not": pc.invert}


def kept(batch: ColumnBatch, flags: Tree) -> ColumnBatch:
    """The records that pass. `flags` gives a boolean for each item of its variable `block`, as a filter's pushdown."""
    in_parts, whole = _tests(flags)
    with suppress(BatchError):  # A part may fail on a record for which the whole condition never reaches it.
        return batch.filter(in_parts(batch))
    return batch.filter(whole(batch))


@lru_cache(maxsize=64)
def _tests(flags: Tree) -> tuple[_Test, _Test]:
    """The test in parts, and as a whole. A part that reads one column is evaluated once for each distinct value."""
    items, block = flags.children
    always, condition = block.children

    def flags_of(part: Tree) -> Tree:
        return flags.over([items, block.over([always, Tree("not", (Tree("not", (part,)),))])])

    def whole(part: Tree) -> _Test:
        function, fields = per_block(flags_of(part)), fields_read(flags_of(part))
        return lambda batch: batch.mapped(function, fields, partial(pa.array, type=pa.bool_()))

    def in_parts(part: Tree) -> _Test:
        if part.kind not in _CONNECTIVES or len(fields_read(flags_of(part)) or ()) < 2:
            return whole(part)
        connective, tests = _CONNECTIVES[part.kind], list(map(in_parts, part.children))
        return lambda batch: connective(*(test(batch) for test in tests))

    return in_parts(condition), whole(condition)
