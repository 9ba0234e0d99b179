"""Has a stage that reads stop after its first few items, however many its source has."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.components.acknowledging import MessageSource
from airflow_batch.components.base import Call, ListWriter, Operation, Report, StageContext
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.source import Source
from airflow_batch.engine.calls.executors import is_async
from airflow_batch.engine.stages.acknowledging import consumer_of
from airflow_batch.errors import BatchError
from airflow_batch.formats.chunk import Chunk
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.store import Store
from airflow_batch.values import LazyList, decode_lines


def peeked(
    store: Store, pipeline: Pipeline, stage: Stage, limit: int, on_cut: Callable[[], None]
) -> Callable[[StageContext], Operation]:
    """A stand-in for the `bind` of a source of messages, which shows up to `limit` of them and takes none."""

    def bind(context: StageContext) -> Operation:
        def peek(config: Any) -> Report:
            source = stage.component.parse(config)
            assert isinstance(source, MessageSource)
            messages = list(source.peek(limit, consumer_of(store, pipeline, stage, source)))
            if len(messages) == limit:
                on_cut()
            report = source.report_of(messages, stage.id, context.new_list(), context.new_list())
            if error := source.error_in(report):
                raise BatchError(error)
            return report

        return Call(peek, context.argument)

    return bind


def sampled(stage: Stage, limit: int, on_cut: Callable[[], None]) -> Callable[[StageContext], Operation]:
    """A stand-in for the component's `bind`, whose call stops after `limit` items and then calls `on_cut`."""

    def bind(context: StageContext) -> Operation:
        def read(config: Any) -> Report:
            source = stage.component.parse(config)
            assert isinstance(source, Source)
            pieces = source.pieces_in_turn(context) if isinstance(source, ReadFile) else source.survey(context)
            chunks = (chunk for piece in pieces for chunk in source.read(piece, context))
            return source.report_of(_first_chunks(chunks, limit, on_cut), context)

        if issubclass(stage.component, Source):
            return Call(read, context.argument)
        sampler = _Sampler(context.new_list, limit, on_cut)
        operation = stage.component.bind(replace(context, new_list=sampler.new_list))
        return (
            replace(operation, function=sampler.around(operation.function))
            if isinstance(operation, Call)
            else operation
        )

    return bind


def _first_chunks(chunks: Iterable[Chunk], left: int, on_cut: Callable[[], None]) -> Iterator[Chunk]:
    for chunk in chunks:
        if chunk.count + len(chunk.malformed) > left:
            malformed = [row for row in chunk.malformed if row.position < left]
            lines = chunk.lines.split(b"\n")[: left - len(malformed)]
            on_cut()
            yield Chunk(len(lines), b"".join(line + b"\n" for line in lines), malformed)
            return
        left -= chunk.count + len(chunk.malformed)
        yield chunk


class _EnoughError(Exception):
    """Ends a call whose list is as long as it need be."""


class _ShortList:
    """A list writer that raises `_EnoughError` when it is given more than `limit` items."""

    def __init__(self, writer: ListWriter, limit: int) -> None:
        self._writer, self._left, self.is_cut = writer, limit, False

    def extend(self, items: Iterable[Any]) -> None:
        taken = list(islice(items, self._left + 1))
        self._writer.extend(taken[: self._left])
        self._left -= len(taken)
        if self._left < 0:
            self.is_cut = True
            raise _EnoughError

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        self.extend(decode_lines(lines))

    def finish(self, columns: Columns | None = None) -> list[Any] | LazyList:
        return self._writer.finish(columns)


class _Sampler:
    """Cuts short the list that a component writes as its output. The stage's calls must be made one at a time."""

    def __init__(self, new_list: Callable[[], ListWriter], limit: int, on_cut: Callable[[], None]) -> None:
        self._new_list, self._limit, self._on_cut = new_list, limit, on_cut
        self._latest: _ShortList | None = None

    def new_list(self) -> ListWriter:
        self._latest = _ShortList(self._new_list(), self._limit)
        return self._latest

    def around(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            with self._until_enough():
                return function(argument)
            return self._latest and self._latest.finish()

        async def call_async(argument: Any) -> Any:
            with self._until_enough():
                return await function(argument)
            return self._latest and self._latest.finish()

        return call_async if is_async(function) else call

    @contextmanager
    def _until_enough(self) -> Iterator[None]:
        self._latest = None
        try:
            yield
        except Exception:  # A component may have turned our error into one of its own.
            if not (self._latest and self._latest.is_cut):
                raise
            self._on_cut()
