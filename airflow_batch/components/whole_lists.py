"""What the components that work on a whole list share."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.components.base import StageContext
from airflow_batch.values import LazyList


def list_of(
    chunks: Generator[bytes, None, None], context: StageContext, columns: Columns | None = None
) -> list[Any] | LazyList:
    """A stage's output from chunks of JSON Lines. Whatever fails, what was spilled to make them is removed at once."""
    output, done = context.new_list(), 0
    with closing(chunks):
        for lines in filter(None, chunks):
            output.add_lines(lines, count := lines.count(b"\n"))
            context.progress(done := done + count, None)
    return output.finish(columns)
