"""Turns the outcomes of one range of a loop into commits."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from airflow_batch.engine.error_groups import ErrorGroup, grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.messages import ErrorLog, describe, location_of
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.nested_log import NestedLogWriter
from airflow_batch.pipeline import Stage
from airflow_batch.stats import FILTERED, SUCCEEDED, Counts

_MOST_LOCATIONS = 50


class RangeWriter:
    """The record loop's `Sink`. While `is_writing`, a signal has cut it off halfway, and nothing may be committed."""

    def __init__(
        self,
        stage: Stage,
        out: Checkpointer,
        nested_log: NestedLogWriter,
        *,
        size: int,
        collects_results: bool,
        notes_effects: bool,
        turn: int,
        allowed_failures: Callable[[], float],
    ) -> None:
        """`size` is the range's number of records, and `turn` orders this try's variables after the earlier ones.

        A loop that `notes_effects` commits which of its unsuccessful records have reached no stage with effects.
        """
        self._notes_effects = notes_effects
        self.out, self.is_writing = out, False
        self.kept = Counts()
        """The records that were taken over without being run."""
        self._stage, self._nested_log, self._size, self._turn = stage, nested_log, size, turn
        self._collects_results, self._allowed_failures = collects_results, allowed_failures
        self._has_nested = any(each.loop_stages for each in stage.loop_stages)
        self._route = [each for each in stage.loop_stages if each.spec.accept != "only_failures"]
        self._errors, self._errors_seen = ErrorLog(), 0
        self._locations: dict[tuple[str, str, str], str] = {}
        self._begin_commit()

    def take(self, block: RecordBlock, first: int, last: int) -> None:
        self.is_writing = True
        marks = block.marks[first:last]
        if self._collects_results:
            block.write_successes(first, last, self.out.output)
        self.out.add(len(marks), counts := Counts.of(marks), block.failures(first, last), marks)
        self._reached += block.stages[first:last]
        self._touched += block.touched[first:last]
        for stage_id, answers in self._whens.items():
            answers.extend(block.whens[stage_id][first:last])
        self._has_unsuccessful |= bool(counts.failed or counts.filtered)
        self._has_filtered |= bool(counts.filtered)
        if block.settled:
            self.kept += Counts.of(block.settled[first:last])
        if block.nested_failures or self._has_nested:
            self._take_nested(block, first, last)
        self.is_writing = False

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        self._errors.add(stage_id, error, block.start + position, block.items[position])
        self._errors_seen += 1
        # Reading a traceback takes longer than many a record, so of a flood of errors only some are looked at.
        is_sampled = self._errors_seen < 1000 or self._errors_seen % 100 == 0
        if is_sampled and len(self._locations) < _MOST_LOCATIONS and (location := location_of(error)):
            self._locations.setdefault((stage_id, type(error).__name__, location), describe(error))

    def commit(self, window: list[RecordBlock], variables: dict[str, Any]) -> float:
        self.is_writing = True
        out, sets_variables = self.out, self._stage.sets_variables
        # Later blocks are looked at first. A record's success is then never saved without those that it waited for.
        finished = (
            [each for block in reversed(window) for each in self._finished_ahead(block)] if self._stage.waits else []
        )
        (ahead := out.new_writer()).add(sorted(finished, key=lambda each: each[0]))
        self._nested_log.flush()
        out.commit(
            ahead=ahead.finish() if finished else None,
            ahead_stop=max((index + 1 for index, _, _ in finished), default=0),
            variables=variables if sets_variables else None,
            turn=self._turn + 1 if sets_variables else 0,
            inner_failures=self._lasting_failures,
            nested=self._nested.finish() if self._nested.count else None,
            nested_errors=self._nested_errors,
            reached=out.put(self._reached, "stages") if self._has_filtered else None,
            touched=out.put(self._touched, "touched") if self._notes_effects and self._has_unsuccessful else None,
            stage_ids=[each.id for each in self._stage.loop_stages] if self._has_filtered else [],
            route=[each.id for each in self._route],
            conditional=list(self._whens),
            whens=out.put(whens, "whens") if (whens := bytearray().join(self._whens.values())) else None,
            locations=[(stage, kind, message, where) for (stage, kind, where), message in list(self._locations.items())]
            if out.has_new_failures
            else [],
            ends_range=out.counts.done == self._size,
        )
        self._begin_commit()
        self.is_writing = False
        return self._allowed_failures()

    def discard(self) -> None:
        self.out.discard()
        self._nested.discard()

    def _begin_commit(self) -> None:
        self._nested, self._lasting_failures = self.out.new_writer(), 0
        self._nested_errors: list[ErrorGroup] = []
        self._reached, self._has_filtered = bytearray(), False
        self._touched, self._has_unsuccessful = bytearray(), False
        self._whens = {each.id: bytearray() for each in self._route if each.when is not None}

    def _take_nested(self, block: RecordBlock, first: int, last: int) -> None:
        for position in range(first, last):
            is_final = block.marks[position] in (SUCCEEDED, FILTERED)
            if is_final:
                self._nested_log.drop(block.start + position)
            for failures in map(iter, block.nested_failures.pop(position, ())):
                while some := list(islice(failures, 512)):
                    self._nested.add(some)
                    self._nested_errors = merged([*self._nested_errors, *grouped(some)])
                    self._lasting_failures += len(some) * is_final

    def _finished_ahead(self, block: RecordBlock) -> Iterator[tuple[int, int, Any]]:
        """The records that have finished since the last checkpoint, while a slow one before them has not."""
        saved, block.saved = block.saved or bytes(len(block.marks)), bytes(block.marks)
        for position in range(block.taken, len(saved)) if saved != block.saved else ():
            if (mark := block.saved[position]) in (SUCCEEDED, FILTERED) and not saved[position]:
                yield block.start + position, mark, block.results[position]
