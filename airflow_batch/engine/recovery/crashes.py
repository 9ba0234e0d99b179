"""Finds the record that kills its process, so that it fails alone.

A range whose last try was cut off runs in a child process, which notes in shared memory the records that it has in
flight. If the child dies, those become suspects, and the next child runs each of them alone. One that kills its process
alone is not run again. A range's first try is never supervised, so healthy runs pay nothing.
"""

import logging
import mmap
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.processes import CrashError, call_in_child
from airflow_batch.engine.state.plans import Range

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_MOST_UNEXPLAINED_DEATHS = 2


class Supervision:
    """What the supervisor has learnt from the deaths so far, and where a child notes its records in flight."""

    def __init__(self, bounds: Range, suspects: set[int], culprits: dict[int, CrashError]) -> None:
        self._start, self._culprits = bounds.start, culprits
        self._flags = mmap.mmap(-1, bounds.stop - bounds.start)
        self.cuts = sorted({cut for index in suspects for cut in (index, index + 1)})
        """The indexes before which a batch must end, so that each suspect has one of its own."""

    def __setitem__(self, index: int, is_in_flight: int) -> None:
        self._flags[index - self._start] = is_in_flight

    def in_flight(self) -> Iterator[int]:
        position = -1
        while (position := self._flags.find(b"\1", position + 1)) >= 0:
            yield self._start + position

    def rejecting_culprits(self, blocks: Iterator[RecordBlock]) -> Iterator[RecordBlock]:
        for block in blocks:
            for index, crash in self._culprits.items():
                if 0 <= index - block.start < len(block.items):
                    block.rejected[index - block.start] = crash
            yield block

    def close(self) -> None:
        self._flags.close()


def supervised(run_range: Callable[[Supervision], _T], bounds: Range) -> _T:
    suspects: set[int] = set()
    culprits: dict[int, CrashError] = {}
    unexplained = 0
    while True:
        with closing(Supervision(bounds, suspects, culprits)) as supervision:
            try:
                return call_in_child(lambda: run_range(supervision))
            except CrashError as crash:
                in_flight = set(supervision.in_flight())
                if in_flight - suspects:
                    log.warning("%s Its %d records in flight are now run one at a time.", crash, len(in_flight))
                    suspects |= in_flight
                elif len(in_flight) == 1 and in_flight.isdisjoint(culprits):
                    culprits[in_flight.pop()] = CrashError(f"This record killed its process twice. {crash}")
                elif (unexplained := unexplained + 1) == _MOST_UNEXPLAINED_DEATHS:
                    raise CrashError(
                        f"{crash} No record was at fault, so look at the handlers' hooks and imports. "
                        "See docs/failures.md#crashes."
                    ) from None
