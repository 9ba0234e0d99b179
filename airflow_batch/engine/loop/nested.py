"""A foreach within a foreach: the same record loop, run to its end for one outer record."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from airflow_batch.components.base import ListWriter, Report
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.guards import failed_expectation
from airflow_batch.engine.calls.lists import PlainList
from airflow_batch.engine.calls.outages import RecordAbandoned
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.body import Body
from airflow_batch.engine.loop.codegen import CompiledLoop, compile_body
from airflow_batch.engine.loop.keys import DuplicateKeyError, NullKeyError, content_digest, key_of
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.loop.ordering import KeyOrder
from airflow_batch.engine.loop.partial import PartialLoop
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.engine.loop.tracking import TrackedRecord, key_of_seed
from airflow_batch.engine.messages import ErrorLog
from airflow_batch.errors import BatchError
from airflow_batch.stats import Counts
from airflow_batch.values import LazyList, blocks_of


def compile_loop(body: Body, partial: PartialLoop | None = None) -> CompiledLoop:
    return compile_body(body, NestedLoop, partial)


def numbered(blocks: Iterable[list[Any]], start: int = 0) -> Iterator[RecordBlock]:
    for items in filter(None, blocks):
        yield RecordBlock(start, items)
        start += len(items)


def with_checked_keys(items: list[Any] | LazyList, formula: Callable[[Any], Any] | None) -> Iterator[RecordBlock]:
    """The blocks of a list whose keys fit into memory. Two items with one key are an error before any is handed out."""
    rejected: dict[int, Exception] = {}
    seen: dict[str, int] = {}
    for index, item in enumerate(items) if formula else ():
        try:
            key = key_of(item, formula)  # type: ignore[arg-type]
        except NullKeyError as error:
            rejected[index] = error
            continue
        if (first := seen.setdefault(content_digest(key), index)) != index:
            raise DuplicateKeyError.of(key, first, index)

    def blocks() -> Iterator[RecordBlock]:
        for block in numbered(blocks_of(items)):
            if rejected:
                block.rejected = {
                    n: rejected[block.start + n] for n in range(len(block.items)) if block.start + n in rejected
                }
            yield block

    return blocks()


class NestedLoop:
    def __init__(self, body: Body) -> None:
        self._body, self._compiled = body, compile_loop(body)
        self._errors = ErrorLog()

    async def __call__(
        self, values: dict[str, Any], outer: tuple[Any, ...], outer_loop: RecordLoop, parent: TrackedRecord
    ) -> tuple[Report, BatchError | None]:
        body, started = self._body, time.monotonic()
        stand_ins, written = body.runtime.stand_ins, ForEach.parse(values["config"])
        config = stand_ins.config(body.loop, written)
        config.items = stand_ins.items(body.loop, written.items, written)
        total, prefix = len(config.items), f"{key_of_seed(parent.seed)}:{body.loop.id}"
        limit = FailureLimit.of(config, total)
        new_list = body.runtime.lists.new_list if isinstance(config.items, LazyList) else PlainList
        sink = _NestedOutcomes(new_list() if config.collect_results else None, new_list(), self._errors)
        ordered_by = config.formula("ordered_by")
        loop = RecordLoop(
            self._compiled,
            sink,
            stop=total,
            allowed_failures=limit.allowed,
            variables=config.variables,
            key_prefix=prefix,
            order=KeyOrder(ordered_by) if ordered_by else None,
            outer=outer,
            parent=(outer_loop, parent),
        )
        blocks = with_checked_keys(config.items, config.formula("key"))
        await loop.run(self._recognised(blocks, config, prefix, parent.work) if body.log else blocks)
        failures = sink.failures.finish()
        error = limit.error_for(body.loop.id, sink.counts, total, merged(grouped(failures))) if failures else None
        if sink.counts.done < total and not error:
            raise RecordAbandoned
        stats = sink.counts.stats(total, time.monotonic() - started)
        output = sink.output.finish() if sink.output else []
        if not error and (unexpected := failed_expectation(values["checks"], output, stats)):
            return Report(None, stats, failures, loop.named_variables()), unexpected
        return Report(output, stats, failures, loop.named_variables()), error

    def _recognised(
        self, blocks: Iterator[RecordBlock], config: ForEach, prefix: str, work: dict[str, Any] | None
    ) -> Iterator[RecordBlock]:
        """Seeds each record by its key or content, as it may have moved, and fills in what earlier tries finished."""
        formula, seen = config.formula("key"), Counter[str]()
        for block in blocks:
            for position, item in enumerate(block.items):
                if self._body.options.seeds_by_index:
                    seed = f"{prefix}:{block.start + position}"
                else:
                    digest = content_digest(
                        key_of(item, formula) if formula and position not in block.rejected else item
                    )
                    seen[digest] += 1
                    seed = f"{prefix}:{digest}:{seen[digest]}"
                block.seeds[position] = seed
                if work and "mark" in (entry := work.get(seed, {})):
                    block.marks[position], block.results[position] = entry["mark"], entry["value"]
            if work:
                block.skip_settled()
            yield block


class _NestedOutcomes:
    def __init__(self, output: ListWriter | None, failures: ListWriter, errors: ErrorLog) -> None:
        self.output, self.failures, self.counts, self._errors = output, failures, Counts(), errors

    def take(self, block: RecordBlock, first: int, last: int) -> None:
        self.counts += Counts.of(block.marks[first:last])
        if self.output:
            self.output.extend(block.successes(first, last))
        if block.errors:
            self.failures.extend(block.failures(first, last))

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        self._errors.add(stage_id, error, block.start + position, block.items[position], noun="Nested record")

    def commit(self, window: list[RecordBlock], variables: dict[str, Any]) -> None:
        """A nested record publishes its own outcome as it finishes (see `tracking`)."""
