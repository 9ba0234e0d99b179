"""What the components that work on a whole list share."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.components.base import StageContext
from airflow_batch.services.spilling.items import has_short_numbers
from airflow_batch.values import LazyList


def list_of(
    chunks: Generator[bytes, None, None], context: StageContext, columns: Columns | None = None, *sources: Any
) -> list[Any] | LazyList:
    """A stage's output from chunks of JSON Lines. Whatever fails, what was spilled to make them is removed at once.

    `sources` are the lists that the lines were copied from, if they hold nothing that was computed.
    """
    output, done = context.new_list(), 0
    short_numbers = bool(sources) and all(map(has_short_numbers, sources))
    with closing(chunks):
        for lines in filter(None, chunks):
            output.add_lines(lines, count := lines.count(b"\n"), short_numbers)
            context.progress(done := done + count, None)
    return output.finish(columns)
