"""What a loop must follow of each record, where stages alone do not say it all: above all, its nested loops.

A record of a nested loop has no place in the journal, whose unit is the outer record. So each one that succeeds
publishes an entry under its seed. If the outer record runs again, the entries spare it what was done:

    {"mark": ..., "value": ...}    The record is finished, and is not run.
    {"calls": {...}}               The record is run, for the sake of its variables or of a nested loop's failures,
                                   but the calls that it has made give their earlier results.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any, Final, Protocol

from airflow_batch.components.base import UNCHANGED, Report
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.keys import content_digest
from airflow_batch.stats import PARTIAL, SUCCEEDED

NOT_RECALLED: Final = object()


class NestedLog(Protocol):
    def publish(self, index: int, seed: str, entry: dict[str, Any]) -> None:
        """Keeps an entry for the outermost record with this index. It may be called from any thread."""


def key_of_seed(seed: str) -> str:
    """A record's `record.key`."""
    return sha256(seed.encode()).hexdigest()[:32]


class TrackedRecord:
    __slots__ = (
        "_calls",
        "_log",
        "_recalled",
        "block",
        "is_partial",
        "outermost",
        "parent",
        "position",
        "seed",
        "work",
    )

    def __init__(
        self, block: RecordBlock, position: int, seed: str, parent: "TrackedRecord | None", log: NestedLog | None
    ) -> None:
        self.block, self.position, self.seed, self.parent, self._log = block, position, seed, parent, log
        self.outermost: TrackedRecord | None = parent and (parent.outermost or parent)
        self.work: dict[str, Any] | None = parent.work if parent else block.nested_work.get(position)
        """The entries of the outermost record, from earlier tries."""
        self.is_partial = False
        self._recalled = self.work and self.work.get(seed, {}).get("calls")
        self._calls: list[tuple[str, Any, Any]] = []

    def recall(self, stage_id: str, argument: Any) -> Any:
        """The result of an earlier call, if there was one. A call that no nested loop feeds has the `argument` None."""
        if not self._recalled or (stored := self._recalled.get(_call_name(stage_id, argument))) is None:
            return NOT_RECALLED
        return UNCHANGED if not stored else stored[0] if len(stored) == 1 else Report(*stored)

    def keep(self, stage_id: str, argument: Any, result: Any) -> None:
        self._calls.append((stage_id, argument, result))

    def add_failures(self, stage_id: str, report: Report, *, can_run_again: bool) -> None:
        """Notes the failed records of a nested loop or reader, even if it has tolerated them."""
        path, record = [], self
        while record.parent:
            path.append(record.block.start + record.position)
            record.is_partial |= can_run_again
            record = record.parent
        record.is_partial |= can_run_again
        failures = _located(report.failures or (), stage_id, [record.block.start + record.position, *reversed(path)])
        record.block.nested_failures.setdefault(record.position, []).append(failures)

    def finish(self, mark: int, value: Any, *, sets_variables: bool) -> int:
        """Publishes what a later try needs of a record that has not failed, and returns its final mark."""
        # A record cannot take another turn at the variables of the outermost loop.
        is_partial = self.is_partial and mark == SUCCEEDED and not (sets_variables and self.parent is None)
        if self._log and (is_partial or self.parent):
            entry: dict[str, Any] = {"mark": mark, "value": value}
            if is_partial or sets_variables:
                entry = {
                    "calls": {_call_name(name, argument): _stored(result) for name, argument, result in self._calls}
                }
            outermost = self.outermost or self
            self._log.publish(outermost.block.start + outermost.position, self.seed, entry)
        return PARTIAL if is_partial else mark


def _call_name(stage_id: str, argument: Any) -> str:
    return stage_id if argument is None else f"{stage_id}:{content_digest(argument)}"


def _stored(result: Any) -> list[Any]:
    if isinstance(result, Report):
        return [result.output, result.stats, result.failures, result.variables]
    return [] if result is UNCHANGED else [result]


def _located(failures: Iterable[dict[str, Any]], stage_id: str, outer: list[int]) -> Iterable[dict[str, Any]]:
    """`index` becomes the outermost record's, and `inner` lists the indexes within it, from the outside in."""
    return ({**each, "index": outer[0], "inner": [*outer[1:], each["index"]], "loop": stage_id} for each in failures)
