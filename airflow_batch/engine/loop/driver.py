"""Runs a loop to its end in batches, and decides when it pauses for its handlers' hooks and takes checkpoints."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Literal

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.errors import OutageError
from airflow_batch.lists.streaming import json_within
from airflow_batch.stats import SUCCEEDED

_GRACE_SECONDS = 2.0
"""How long a task that is told to stop waits for the calls in flight."""
RESULT_BYTES_PER_BLOCK = 256 * 1024
_MOST_CALLS_PER_BLOCK = 1024


def drive_loop(
    loop: RecordLoop,
    feed: "Feed",
    block_size: int | Literal["auto"],
    can_commit: Callable[[], bool] = lambda: False,
) -> None:
    """Runs all records of the feed. A batch ends with nothing in flight, the hooks, and then a checkpoint."""
    runtime = loop.compiled.body.runtime
    lifecycle = runtime.lifecycle
    # Otherwise a checkpoint can be taken in passing, and a slow record holds nobody up.
    must_drain = lifecycle.pauses or lifecycle.buffers_to_the_end or loop.compiled.sets_variables_ahead
    pause = must_drain and block_size == "auto" and not lifecycle.buffers_to_the_end
    is_flushing = False
    try:
        while True:
            batch = feed.batch(None if block_size == "auto" else block_size)
            runtime.executor.drive(loop.run(batch, checkpoints=not must_drain, pause=pause))
            last = loop.stopped or loop.position >= loop.stop
            is_flushing = True
            lifecycle.end_batch(last=last)
            is_flushing = False
            if last or not lifecycle.buffers_to_the_end:
                loop.checkpoint()
            if last:
                return
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, OutageError):
            raise
        # An outage, a signal or the task's timeout has ended the loop, and what it has done is still committed.
        loop.abandon()
        deadline = time.monotonic() + _GRACE_SECONDS
        while not loop.is_idle() and time.monotonic() < deadline:
            time.sleep(0.01)
        # A hook that was cut off may have emptied its buffer without writing it.
        if not is_flushing and can_commit() and loop.can_checkpoint(drained=must_drain):
            with suppress(Exception):
                lifecycle.end_batch(last=lifecycle.buffers_to_the_end)
                loop.checkpoint()
        raise


class Feed:
    """Hands out blocks, and cuts them where a batch ends or where their results would take too much memory."""

    def __init__(
        self, blocks: Iterator[RecordBlock], cuts: Sequence[int] = (), measured: RecordLoop | None = None
    ) -> None:
        """A batch also ends before each index in `cuts`. The results of the `measured` loop set a block's length."""
        self._blocks, self._cuts, self._measured = blocks, cuts, measured
        self._block: RecordBlock | None = None
        self._offset, self._length = 0, 2

    def batch(self, size: int | None) -> Iterator[RecordBlock]:
        while size != 0 and (block := self._block or next(self._blocks, None)):
            first = self._offset
            if (place := bisect_right(self._cuts, block.start + first)) < len(self._cuts):
                until_cut = self._cuts[place] - block.start - first
                size = until_cut if size is None else min(size, until_cut)
            length = min(filter(None, (len(block.items) - first, size, self._next_length())))
            self._block, self._offset = (None, 0) if first + length == len(block.items) else (block, first + length)
            size = size and size - length
            yield block if length == len(block.items) else block.part(first, first + length)

    def _next_length(self) -> int | None:
        """As many records as should make `RESULT_BYTES_PER_BLOCK`, judging by a recent result."""
        if (loop := self._measured) is None:
            return None
        body, sample = loop.compiled.body, loop.latest_result
        for block in islice(reversed(loop.window), body.width + 1):
            if (position := block.marks.rfind(SUCCEEDED)) >= 0:
                sample = block.results[position]
                break
        if sample is not None or loop.position:
            text = json_within(sample, RESULT_BYTES_PER_BLOCK)
            self._length = min(RESULT_BYTES_PER_BLOCK // len(text), 2 * self._length) if text else 1
        return min(self._length, _MOST_CALLS_PER_BLOCK) if body.waits else self._length
