"""The one record loop: workers take records from a window of blocks, and outcomes leave it in input order."""

import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from typing import Any, Protocol

from airflow_batch.engine.loop.blocks import Before, Errors, Record, RecordBlock
from airflow_batch.engine.loop.bulk import Groups
from airflow_batch.engine.loop.codegen import CompiledLoop
from airflow_batch.engine.messages import describe
from airflow_batch.errors import TASK_ERRORS
from airflow_batch.stats import PENDING

CHECKPOINT_SECONDS = 1.0
_WINDOW_BLOCKS = 128
"""How far workers may run ahead of a slow record. This bounds the loop's memory."""


def key_seed(prefix: str, index: int) -> str:
    return f"{prefix}:{index}"


class Sink(Protocol):
    def take(self, block: RecordBlock, first: int, last: int) -> None:
        """Receives the outcomes at these positions, in input order."""

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        """Hears of each error as it happens."""


_Job = tuple[int, Callable[[], Awaitable[None]]]
"""How far along the stages some work is, and the work."""


class RecordLoop:
    def __init__(
        self,
        compiled: CompiledLoop,
        sink: Sink,
        *,
        allowed_failures: float,
        variables: dict[str, Any],
        key_prefix: str,
        outer: tuple[Any, ...] = (),
    ) -> None:
        body = compiled.body
        # The generated sections use these.
        self.outer = outer
        self.variables = [variables.get(name) for name in body.variables]
        self.groups = [Groups(bulk, keeps_order=not body.parallel) for bulk in compiled.bulks]
        self.deadline = math.inf

        self.window: deque[RecordBlock] = deque()
        self.position = 0
        """The index after the last record whose outcome has been handed on."""
        self.failed = 0
        self.stopped = False
        """No further record is begun. Those that have been are finished."""
        self.compiled, self._sink, self._key_prefix = compiled, sink, key_prefix
        self._executor = body.runtime.executor
        self._allowed_failures = allowed_failures
        self._lock = threading.RLock()
        self._semaphore = self._executor.semaphore()
        self._busy = [0] * (2 * len(compiled.sections))
        self._sleepers = 0
        self._abandoned = False
        self._last_index = math.inf
        """The record that took a sequential loop past its limit, if later ones were under way by then."""
        self._gathered = (body.width + 1) * sum(bulk.size or (bulk.max_bytes or 0) // 16 for bulk in compiled.bulks)

    async def run(
        self, blocks: Iterator[RecordBlock], *, checkpoint: Callable[[], None] | None = None, pause: bool = False
    ) -> None:
        """Takes `blocks` through the stages, until none is left or the loop is stopped.

        About once a second it calls `checkpoint`, with records still in flight; or, to `pause`, it lets them land
        and returns early.
        """
        self._blocks: Iterator[RecordBlock] | None = blocks
        self._checkpoint, self._pause, self._feeding = checkpoint, pause, True
        self._set_due(time.monotonic() + CHECKPOINT_SECONDS if checkpoint or pause else math.inf)
        try:
            await self._executor.together(self.compiled.body.width, self._worker)
        except BaseException:
            self.abandon()
            raise
        self.hand_on()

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

    def can_checkpoint(self, *, landed: bool) -> bool:
        """After `abandon`: whether no checkpoint is under way and, if they must have `landed`, no record either."""
        if landed:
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
                block.taken, self.position = last, block.start + last
            if last < len(block.marks):
                return
            with self._lock:
                self.window.popleft()

    def named_variables(self) -> dict[str, Any]:
        return dict(zip(self.compiled.body.variables, self.variables, strict=True))

    def key(self, block: RecordBlock, position: int) -> str:
        seed = block.seeds[position] if block.seeds else key_seed(self._key_prefix, block.start + position)
        return sha256(seed.encode()).hexdigest()[:32]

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
        if isinstance(error, TASK_ERRORS):
            raise error
        self._sink.saw(stage_id, error, block, position)
        if not errors:
            with self._lock:
                self.failed += 1
                self.allow(self._allowed_failures)
                if before is not None and self.stopped and not self.compiled.body.parallel:
                    self._end_at(block.start + position, before)
        return [*errors, {"stage": stage_id, "type": type(error).__name__, "message": describe(error)}]

    def _end_at(self, index: int, before: Before) -> None:
        if index < self._last_index:
            self._last_index = index
            if self.compiled.sets_variables_ahead:
                self.variables = [before.get(place, value) for place, value in enumerate(self.variables)]
                for block in self.window:
                    block.reopen_after(index)

    def _in_time(self, records: Iterable[Record]) -> Iterator[Record]:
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
            try:
                await job[1]()
            finally:
                with self._lock:
                    self._busy[job[0]] -= 1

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
            if due and self._checkpoint:
                self._set_due(math.inf)
                return -1, partial(self._take_checkpoint, self._checkpoint)
            if self.window and PENDING not in self.window[0].marks:
                return -1, self._hand_on
        for number in reversed(range(len(self.groups))):
            groups = self.groups[number]
            if groups.passed:
                passed = groups.take_passed()
                # What later records made of a failed one's variables is void. Otherwise they finish what they began.
                records = self._in_time(passed) if self.compiled.sets_variables_ahead else passed
                return 2 * number + 2, partial(self.compiled.sections[number + 1], self, records)
            if groups.ready:
                return 2 * number + 1, partial(self._run_group, groups, groups.ready.popleft())
        if block := self._open_block():
            return 0, partial(self.compiled.sections[0], self, block)
        for number, groups in enumerate(self.groups):
            if groups.gathering:
                if any(self._busy[: 2 * number + 1]) or self._busy[-1]:
                    return None  # More records may yet join it.
                groups.seal()
                return self._next_job()
        return None

    def _open_block(self) -> RecordBlock | None:
        if self.stopped or not self._feeding:
            return None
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
        if len(self.window) < _WINDOW_BLOCKS + self.compiled.body.width:
            return False
        return self.window[-1].start - self.window[0].start > self._gathered

    def _set_due(self, moment: float) -> None:
        self._due = moment
        self.deadline = 0 if self.stopped or self._abandoned else moment

    async def _take_checkpoint(self, checkpoint: Callable[[], None]) -> None:
        await self._executor.call(checkpoint)
        with self._lock:  # Timed from its end, or a slow store would leave no time for records.
            self._set_due(time.monotonic() + CHECKPOINT_SECONDS)

    async def _hand_on(self) -> None:
        self.hand_on()

    async def _run_group(self, groups: Groups, records: list[Record]) -> None:
        if self.stopped and (groups is self.groups[0] or self.compiled.sets_variables_ahead):
            records = list(self._in_time(records))
        if members := [record for record in records if record.joins]:
            await groups.stage.run(members, self.outer, self._fail)
        groups.passed.extend(records)

    def _fail(self, record: Record, stage_id: str, error: Exception) -> None:
        record.errors = self.note(record.errors, stage_id, error, record.block, record.position, record.before)
