"""Decides when a loop pauses for its handlers' hooks, and when it takes a checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.record_loop import RecordLoop

_GRACE_SECONDS = 2.0
"""How long a task that is told to stop waits for the calls in flight."""


def drive_loop(
    loop: RecordLoop,
    blocks: Iterator[RecordBlock],
    stop: int,
    block_size: int | Literal["auto"],
    commit: Callable[[], None],
    can_commit: Callable[[], bool] = lambda: False,
) -> None:
    """Runs the records up to index `stop`. A batch ends with nothing in flight, the hooks, and then a checkpoint."""
    compiled = loop.compiled
    runtime = compiled.body.runtime
    lifecycle = runtime.lifecycle
    # Otherwise a checkpoint can be taken in passing, and a slow record holds nobody up.
    must_land = lifecycle.pauses or lifecycle.buffers_to_the_end or compiled.sets_variables_ahead
    pause = must_land and block_size == "auto" and not lifecycle.buffers_to_the_end
    feed, is_flushing = _Feed(blocks), False
    try:
        while True:
            batch = feed.up_to(None if block_size == "auto" else block_size)
            runtime.executor.drive(loop.run(batch, checkpoint=None if must_land else commit, pause=pause))
            last = loop.stopped or loop.position >= stop
            is_flushing = True
            lifecycle.end_batch(last=last)
            is_flushing = False
            if last or not lifecycle.buffers_to_the_end:
                commit()
            if last:
                return
    except Exception:
        raise
    except BaseException:  # A signal or the task's timeout.
        loop.abandon()
        deadline = time.monotonic() + _GRACE_SECONDS
        while not loop.is_idle() and time.monotonic() < deadline:
            time.sleep(0.01)
        # A hook that was cut off may have emptied its buffer without writing it.
        if not is_flushing and can_commit() and loop.can_checkpoint(landed=must_land):
            with suppress(Exception):
                lifecycle.end_batch(last=lifecycle.buffers_to_the_end)
                commit()
        raise


class _Feed:
    """Hands out blocks, cutting one in two where a batch ends inside it."""

    def __init__(self, blocks: Iterator[RecordBlock]) -> None:
        self._blocks = blocks
        self._rest: RecordBlock | None = None

    def up_to(self, count: int | None) -> Iterator[RecordBlock]:
        while count != 0 and (block := self._rest or next(self._blocks, None)):
            self._rest = None
            if count is not None:
                if len(block.items) > count:
                    block, self._rest = block.part(0, count), block.part(count, len(block.items))
                count -= len(block.items)
            yield block
