"""What the components that work on a whole list share."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.components.base import StageContext
from airflow_batch.expressions import ExpressionError
from airflow_batch.lists.parts import Part
from airflow_batch.services.spilling.database import SpillMemoryError
from airflow_batch.services.spilling.items import UnsuitedError, has_short_numbers
from airflow_batch.values import LazyList


def list_of(
    parts: Generator[Part, None, None], context: StageContext, columns: Columns | None = None, *sources: Any
) -> list[Any] | LazyList:
    """A stage's output from its parts. Whatever fails, what was spilled to make them is removed at once.

    `sources` are the lists that the lines were copied from, if they hold nothing that was computed.
    """
    output, done = context.new_list(), 0
    short_numbers = bool(sources) and all(map(has_short_numbers, sources))
    with closing(parts):
        for part in filter(None, parts):
            if isinstance(part, bytes):
                output.add_lines(part, count := part.count(b"\n"), short_numbers)
            else:
                output.extend(part)
                count = len(part)
            context.progress(done := done + count, None)
    return output.finish(columns)


def by_typed_keys(
    parts: Generator[Part, None, None], context: StageContext, columns: Columns | None, *sources: Any
) -> list[Any] | LazyList | None:
    """`list_of` what a function of `spilling.typed` gives, or None if the general code must do the work.

    That code also has the words for every mistake.
    """
    with suppress(UnsuitedError, ExpressionError, SpillMemoryError):
        return list_of(parts, context, columns, *sources)
    return None
