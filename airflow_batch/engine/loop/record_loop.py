"""The one record loop: workers take records from a window of blocks, and outcomes leave it in input order."""

import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

from airflow_batch.engine.calls.outages import RecordAbandoned
from airflow_batch.engine.loop.blocks import Before, Errors, RecordBlock
from airflow_batch.engine.loop.bulk import Groups, WaitingRecord
from airflow_batch.engine.loop.codegen import CompiledLoop
from airflow_batch.engine.loop.ordering import KeyOrder
from airflow_batch.engine.loop.tracking import TrackedRecord, key_of_seed
from airflow_batch.engine.messages import failure_of
from airflow_batch.errors import TASK_ERRORS, OutageError
from airflow_batch.pipeline.model import Stage
from airflow_batch.stats import PENDING

_MOST_EXTRA_WORKERS = 16
"""How many further records may be tried while others are held for a service that seems to be down."""


def key_seed(prefix: str, index: int) -> str:
    return f"{prefix}:{index}"


class Sink(Protocol):
    def take(self, block: RecordBlock, first: int, last: int) -> None:
        """Receives the outcomes at these positions, in input order."""

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        """Hears of each error as it happens."""

    def commit(self, window: list[RecordBlock], variables: dict[str, Any]) -> float | None:
        """Takes a checkpoint. It may return how many records of this loop are now allowed to fail."""


class InFlight(Protocol):
    def __setitem__(self, index: int, is_in_flight: int) -> None: ...


_Job = tuple[int, Callable[[], Awaitable[object]]]
"""How far along the stages some work is, and the work."""


class RecordLoop:
    """Workers take jobs until none is left: records for a section, a group for a bulk stage, or handing on outcomes.

    These invariants hold:

    - `window` holds, in order, every block that has a record whose outcome the sink has not been given.
    - A record is begun at most once, and only its own worker writes its outcome. Its mark is written last, so whoever
      sees a mark also sees the result or the error.
    - The sink gets outcomes in input order, from one worker at a time. `_busy[-1]` counts that worker, and the other
      entries count the workers at each section and bulk stage.
    - A section returns after its current record once `deadline` has passed. That is how a checkpoint, a stop and a
      signal reach the generated code, which takes no lock.
    - Once `stopped`, no record is begun. Those that have been are finished.
    """

    def __init__(
        self,
        compiled: CompiledLoop,
        sink: Sink,
        *,
        stop: int,
        allowed_failures: float,
        variables: dict[str, Any],
        key_prefix: str,
        order: KeyOrder | None = None,
        in_flight: InFlight | None = None,
        outer: tuple[Any, ...] = (),
        parent: "tuple[RecordLoop, TrackedRecord] | None" = None,
    ) -> None:
        """`stop` is the index after the last record. `in_flight` is kept at 1 for each record under way, by index."""
        body = compiled.body
        # The generated sections use these.
        self.outer = outer
        self.variables = [variables.get(name) for name in body.variables]
        self.groups = [Groups(bulk, keeps_order=not body.parallel) for bulk in compiled.bulks]
        self.deadline = math.inf

        self.window: deque[RecordBlock] = deque()
        self.position, self.stop = 0, stop
        """The index after the last record whose outcome has been handed on."""
        self.latest_result: Any = None
        self.failed = 0
        self.stopped = False
        self.is_sequential = not body.parallel
        self.compiled, self._sink, self._key_prefix = compiled, sink, key_prefix
        self._order, self._in_flight = order, in_flight
        self._outer_loop: RecordLoop | None = parent[0] if parent else None
        self._outer_record: TrackedRecord | None = parent[1] if parent else None
        self._executor, self._limits = body.runtime.executor, body.options.limits
        self._allowed_failures = allowed_failures
        self._lock = threading.RLock()
        self._semaphore = self._executor.semaphore()
        self._busy = [0] * (2 * len(compiled.sections))
        self._sleepers = self._extra_workers = 0
        self._abandoned = False
        self._extra_error: BaseException | None = None
        self._last_index = math.inf
        """The record that took a sequential loop past its limit, if later ones were under way by then."""
        self._grouped = (body.width + 1) * sum(bulk.size or (bulk.max_bytes or 0) // 16 for bulk in compiled.bulks)

    async def run(self, blocks: Iterator[RecordBlock], *, checkpoints: bool = False, pause: bool = False) -> None:
        """Takes `blocks` through the stages, until none is left or the loop is stopped.

        About once a second it takes a checkpoint, with records still in flight; or, to `pause`, it lets them finish
        and returns early.
        """
        self._blocks: Iterator[RecordBlock] | None = blocks
        self._checkpoints, self._pause, self._feeding = checkpoints, pause, True
        self._set_due(time.monotonic() + self._limits.checkpoint_seconds if checkpoints or pause else math.inf)
        try:
            await self._executor.together(self.compiled.body.width, self._worker)
            if self._extra_error:
                raise self._extra_error
        except BaseException:
            self.abandon()
            raise
        self.hand_on()

    def checkpoint(self) -> None:
        self.hand_on()
        if (allowed := self._sink.commit(list(self.window), self.named_variables())) is not None:
            self.allow(allowed)

    def allow(self, failures: float) -> None:
        """Sets how many of this loop's records may fail."""
        self._allowed_failures = failures
        if self.failed > failures:
            self.stopped, self.deadline = True, 0

    def abandon(self) -> None:
        """Makes each worker leave after its current record."""
        with self._lock:
            self._abandoned, self.deadline = True, 0
            self._wake(self._sleepers)

    def is_idle(self) -> bool:
        return not any(self._busy)

    def can_checkpoint(self, *, drained: bool) -> bool:
        """After `abandon`: whether no checkpoint is under way and, if it must have `drained`, no record either."""
        if drained:
            return self.is_idle() and not any(each.gathering or each.ready or each.passed for each in self.groups)
        return not self._busy[-1]

    def hand_on(self) -> None:
        """Gives the sink the outcomes that no unfinished record precedes."""
        while self.window:
            block = self.window[0]
            if (last := block.marks.find(PENDING, block.taken)) < 0:
                last = len(block.marks)
            if last > block.taken:
                self._sink.take(block, block.taken, last)
                block.taken, self.position, self.latest_result = last, block.start + last, block.results[last - 1]
            if last < len(block.marks):
                return
            with self._lock:
                self.window.popleft()

    def named_variables(self) -> dict[str, Any]:
        return dict(zip(self.compiled.body.variables, self.variables, strict=True))

    def key(self, block: RecordBlock, position: int) -> str:
        return key_of_seed(self._seed(block, position))

    def begin(self, block: RecordBlock, position: int) -> TrackedRecord:
        if self._in_flight is not None:
            self._in_flight[block.start + position] = 1
        return TrackedRecord(block, position, self._seed(block, position), self._outer_record, self.compiled.body.log)

    def end(self, block: RecordBlock, position: int) -> None:
        if self._in_flight is not None:
            self._in_flight[block.start + position] = 0
        if self._order:
            with self._lock:
                self._order.finish(block, position)

    def _seed(self, block: RecordBlock, position: int) -> str:
        return block.seeds.get(position) or key_seed(self._key_prefix, block.start + position)

    # A circuit breaker asks for these four (see `calls.outages.WaitingLoop`).

    @property
    def has_stopped(self) -> bool:
        return self.stopped or self._abandoned or bool(self._outer_loop and self._outer_loop.has_stopped)

    @property
    def running(self) -> int:
        return sum(self._busy[:-1])

    def has_records_beyond(self, count: int) -> bool:
        window = list(self.window)
        unopened = self.stop - (window[-1].start + len(window[-1].items) if window else self.position)
        if unopened + sum(block.marks.count(PENDING) for block in window) > count:
            return True
        return self._outer_loop is not None and self._outer_loop.has_records_beyond(1)

    def look_ahead(self, stage: Stage, held: int) -> bool:
        with self._lock:
            if self.groups or self._extra_workers >= _MOST_EXTRA_WORKERS:
                return False
            if self.is_sequential and not self._may_overtake(stage, held):
                return False
            if (job := self._first_section_job(one_record=True)) is None:
                return False
            self._busy[0] += 1
            self._extra_workers, self.deadline = self._extra_workers + 1, 0
        self._executor.spawn(partial(self._extra_worker, job))
        return True

    def _may_overtake(self, stage: Stage, held: int) -> bool:
        """Whether a sequential loop keeps its promises if the next record gets as far as the held ones' stage."""
        body = self.compiled.body
        if body.loop.sets_variables or stage.when is not None or body.runtime.lifecycle.is_tied_to_thread:
            return False
        if stage not in (stages := body.loop.loop_stages):
            return False
        has_effects = any(each.has_effects for each in stages[: stages.index(stage) + 1])
        return not has_effects or self.failed + held <= self._allowed_failures

    def note(
        self,
        errors: Errors,
        stage_id: str,
        error: Exception,
        block: RecordBlock,
        position: int,
        before: Before | None = None,
    ) -> Errors:
        """A record's errors, with this one added. Only one that has reached a bulk stage has a `before`."""
        if isinstance(error, (OutageError, *TASK_ERRORS)):
            raise error
        self._sink.saw(stage_id, error, block, position)
        if not errors:
            with self._lock:
                self.failed += 1
                self.allow(self._allowed_failures)
                if before is not None and self.stopped and not self.compiled.body.parallel:
                    self._end_at(block.start + position, before)
        return [*errors, failure_of(stage_id, error)]

    def _end_at(self, index: int, before: Before) -> None:
        if index < self._last_index:
            self._last_index = index
            if self.compiled.sets_variables_ahead:
                self.variables = [before.get(place, value) for place, value in enumerate(self.variables)]
                for block in self.window:
                    block.reopen_after(index)

    def _in_time(self, records: Iterable[WaitingRecord]) -> Iterator[WaitingRecord]:
        """Leaves unprocessed those that come after the loop's end. One that has failed is still to be reported."""
        return (each for each in records if each.errors or each.block.start + each.position < self._last_index)

    async def _worker(self) -> None:
        while True:
            with self._lock:
                if job := None if self._abandoned else self._next_job():
                    self._busy[job[0]] += 1
                    self._wake(1)  # Where there was one job, there may be more.
                elif self._abandoned or self.is_idle():
                    self._wake(self._sleepers)
                    return
                else:
                    self._sleepers += 1
            if job is None:
                await self._semaphore.acquire()
                continue
            await self._do(job)

    async def _do(self, job: _Job) -> None:
        try:
            await job[1]()
        except RecordAbandoned:
            self.stopped, self.deadline = True, 0
        finally:
            with self._lock:
                self._busy[job[0]] -= 1

    async def _extra_worker(self, job: _Job) -> None:
        async def work() -> None:
            try:
                await job[1]()
            except RecordAbandoned:
                raise
            except BaseException as error:
                self._extra_error = error
                self.abandon()

        await self._do((job[0], work))
        with self._lock:
            self._extra_workers -= 1
            self._set_due(self._due)
            self._wake(self._sleepers)

    def _wake(self, count: int) -> None:
        for _ in range(min(count, self._sleepers)):
            self._sleepers -= 1
            self._semaphore.release()

    def _next_job(self) -> _Job | None:
        """Work further along the stages goes first, which keeps a single worker in order and the window short."""
        due = time.monotonic() > self._due
        if due and self._pause and not (self.groups and self.groups[0].gathering and not self.groups[0].ready):
            self._feeding = False
        if not self._busy[-1]:
            if due and self._checkpoints:
                self._set_due(math.inf)
                return -1, self._take_checkpoint
            if self.window and PENDING not in self.window[0].marks:
                return -1, self._hand_on
        elif due and self._checkpoints:
            # The worker at the sink takes the checkpoint next. The others would only hold it up, by queueing for the
            # lock after each record.
            self._set_deadline(math.inf)
        for number in reversed(range(len(self.groups))):
            groups = self.groups[number]
            if groups.passed:
                passed = groups.take_passed()
                # What later records made of a failed one's variables is void. Otherwise they finish what they began.
                records = self._in_time(passed) if self.compiled.sets_variables_ahead else passed
                return 2 * number + 2, partial(self.compiled.sections[number + 1], self, None, records)
            if groups.ready:
                return 2 * number + 1, partial(self._run_group, groups, groups.ready.popleft())
        if not (self._extra_workers and self.is_sequential) and (job := self._first_section_job()):
            return job
        for number, groups in enumerate(self.groups):
            if groups.gathering:
                if any(self._busy[: 2 * number + 1]) or self._busy[-1]:
                    return None  # More records may yet join it.
                groups.seal()
                return self._next_job()
        return None

    def _first_section_job(self, *, one_record: bool = False) -> _Job | None:
        if self.stopped or not self._feeding:
            return None
        if self._order and (ready := self._order.take()):
            block, position = ready
            return 0, partial(self.compiled.sections[0], self, block, [(position, block.items[position])])
        while opened := self._open_block():
            if self._order:
                self._order.add(opened)
                return self._first_section_job(one_record=True) if one_record else (0, _nothing)
            if not one_record:
                return 0, partial(self._run_block, opened)
            if record := next(opened.cursor, None):
                return 0, partial(self.compiled.sections[0], self, opened, [record])
            opened.exhausted = True
        return None

    async def _run_block(self, block: RecordBlock) -> None:
        if await self.compiled.sections[0](self, block, block.cursor):
            block.exhausted = True

    def _open_block(self) -> RecordBlock | None:
        if self.window and not self.window[-1].exhausted:
            return self.window[-1]
        if self._blocks is None or self._window_is_full():
            return None
        if block := next(self._blocks, None):
            self.window.append(block)
        else:
            self._blocks = None
        return block

    def _window_is_full(self) -> bool:
        if self._order and self._order.is_backed_up:
            return True
        if len(self.window) < self._limits.window_blocks + self.compiled.body.width:
            return False
        return self.window[-1].start - self.window[0].start > self._grouped

    def _set_due(self, moment: float) -> None:
        self._due = moment
        self._set_deadline(moment)

    def _set_deadline(self, moment: float) -> None:
        self.deadline = 0 if self.stopped or self._abandoned or self._extra_workers else moment

    async def _take_checkpoint(self) -> None:
        await self._executor.call(self.checkpoint)
        with self._lock:  # Timed from its end, or a slow store would leave no time for records.
            self._set_due(time.monotonic() + self._limits.checkpoint_seconds)

    async def _hand_on(self) -> None:
        self.hand_on()

    async def _run_group(self, groups: Groups, records: list[WaitingRecord]) -> None:
        if self.stopped and (groups is self.groups[0] or self.compiled.sets_variables_ahead):
            records = list(self._in_time(records))
        if members := [record for record in records if record.joins]:
            try:
                await groups.stage.run(members, self, self.outer, self._fail)
            except RecordAbandoned:  # The group may have been split, and its first parts sent.
                groups.passed.extend(takewhile(lambda record: not record.joins, records))
                raise
        groups.passed.extend(records)

    def _fail(self, record: WaitingRecord, stage_id: str, error: Exception) -> None:
        record.errors = self.note(record.errors, stage_id, error, record.block, record.position, record.before)


async def _nothing() -> None:
    pass
