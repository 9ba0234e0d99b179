"""A foreach within a foreach: the same record loop, run to its end for one outer record."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_batch.components.base import ListWriter, Report, parse_config
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.lists import PlainList
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.body import Body
from airflow_batch.engine.loop.codegen import CompiledLoop, compile_body
from airflow_batch.engine.loop.limits import FailureLimit, LoopFailedError
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.stats import Counts
from airflow_batch.values import LazyList, blocks_of


def compile_loop(body: Body) -> CompiledLoop:
    return compile_body(body, NestedLoop)


def numbered(blocks: Iterable[list[Any]], start: int = 0) -> Iterator[RecordBlock]:
    for items in filter(None, blocks):
        yield RecordBlock(start, items)
        start += len(items)


class NestedLoop:
    def __init__(self, body: Body) -> None:
        self._body, self._compiled = body, compile_loop(body)
        outer_key = f"key{body.depth - 1}"
        self._outer_key = body.outer.index(outer_key) if outer_key in body.outer else None

    async def __call__(self, values: dict[str, Any], outer: tuple[Any, ...]) -> tuple[Report, LoopFailedError | None]:
        started, stage_id = time.monotonic(), self._body.loop.id
        config = parse_config(ForEach, values)
        total = len(config.items)
        limit = FailureLimit.of(config, total)
        new_list = self._body.runtime.lists.new_list if isinstance(config.items, LazyList) else PlainList
        sink = _NestedOutcomes(new_list() if config.collect_results else None, new_list())
        loop = RecordLoop(
            self._compiled,
            sink,
            allowed_failures=limit.allowed,
            variables=config.variables,
            key_prefix="" if self._outer_key is None else f"{outer[self._outer_key]}:{stage_id}",
            outer=outer,
        )
        await loop.run(numbered(blocks_of(config.items)))
        failures = sink.failures.finish()
        stats = sink.counts.stats(total, time.monotonic() - started)
        report = Report(sink.output.finish() if sink.output else [], stats, failures, loop.named_variables())
        return report, limit.error_for(stage_id, sink.counts, total, merged(grouped(failures))) if failures else None


class _NestedOutcomes:
    def __init__(self, output: ListWriter | None, failures: ListWriter) -> None:
        self.output, self.failures, self.counts = output, failures, Counts()

    def take(self, block: RecordBlock, first: int, last: int) -> None:
        self.counts += Counts.of(block.marks[first:last])
        if self.output:
            self.output.extend(block.successes(first, last))
        if block.errors:
            self.failures.extend(block.failures(first, last))

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        """The outer record reports it, if the loop fails."""
