"""Follows a record through a run: from the reader that read it to each loop and load that it then reached.

No stage stores where its items came from, so the values tell. A record of a later stage continues an earlier one if
its item is that one's result, and if either the two have the same place in lists of the same length, or the value is
an object that no other record of either stage has. Two loops over the same list share their records likewise.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import UNSET, structs

from airflow_batch.engine.loop.keys import canonical_json
from airflow_batch.engine.search.records import Record, StageRecords

_UNSETTLED = ("failed", "unprocessed")


class Ways:
    """Finds each record's way: the records that stand for it in the stages of one run."""

    def __init__(self, stages: list[StageRecords]) -> None:
        """The `stages` are in the order in which they run."""
        self._stages = {records.stage_id: records for records in stages}
        self._order = list(self._stages)
        self._by_value = cache(self._places_by_value)
        self._at = cache(self._record_at)

    def followed(self, found: list[Record], *, keeps_lead: bool = False) -> list[Record]:
        """One record for each way that the `found` ones lie on, with its `way` filled in.

        That is the record at which the way has failed, or else its last one. With `keeps_lead` it is the one that was
        found.
        """
        seen, followed = set[tuple[str, int]](), []
        for record in found:
            if (record.of, record.index) not in seen:
                way = self.way([record])
                seen.update((each.of, each.index) for each in way)
                followed.append(joined(way, record if keeps_lead else None))
        return followed

    def way(self, known: list[Record]) -> list[Record]:
        """These records and all that are linked to them, in the order of their stages."""
        way, waiting = {record.of: record for record in known}, list(known)
        while waiting:
            record = waiting.pop()
            for stage_id in (each for each in self._order if each not in way):
                if linked := self._linked(record, self._stages[stage_id]):
                    waiting.append(way.setdefault(stage_id, linked))
        return [way[stage_id] for stage_id in self._order if stage_id in way]

    def _linked(self, record: Record, other: StageRecords) -> Record | None:
        own = self._stages[record.of]
        is_later = self._order.index(other.stage_id) > self._order.index(record.of)
        for index in self._onward(own, record, other) if is_later else self._back(own, record, other):
            if found := self._at(other.stage_id, index):
                earlier, later = (record, found) if is_later else (found, record)
                if later.item == self._stages[earlier.of].output_of(earlier):
                    return found
        if not record.is_removal and own.item_count and own.item_count == other.item_count:
            found = self._at(other.stage_id, record.index)
            return found if found and found.item == record.item else None
        return None

    def _onward(self, own: StageRecords, record: Record, later: StageRecords) -> Iterator[int]:
        """The indices at which a later stage may have this record's output as its item."""
        if (output := own.output_of(record)) is not UNSET:
            if own.output_count == later.item_count:
                yield own.position_in_output(record.index)
            yield from (index for _, index in self._only_match(output, own, later))

    def _back(self, own: StageRecords, record: Record, earlier: StageRecords) -> Iterator[int]:
        """The indices at which an earlier stage may have this record's item as its output."""
        if not record.is_removal:
            if earlier.output_count == own.item_count and record.index < earlier.output_count:
                yield earlier.index_of_output(record.index)
            yield from (earlier.index_of_output(place) for place, _ in self._only_match(record.item, earlier, own))

    def _only_match(self, value: Any, earlier: StageRecords, later: StageRecords) -> Iterator[tuple[int, int]]:
        """Its position in the earlier stage's output and its index in the later stage, if each has it once."""
        index = self._by_value(later.stage_id, False).get(_digest(value)) if isinstance(value, dict) else None
        if index is not None and (position := self._by_value(earlier.stage_id, True).get(_digest(value))) is not None:
            yield position, index

    def _places_by_value(self, stage_id: str, of_output: bool) -> dict[int, int | None]:
        places: dict[int, int | None] = {}
        for place, value in self._stages[stage_id].comparable(of_output=of_output):
            digest = _digest(value)
            places[digest] = None if digest in places else place
        return places

    def _record_at(self, stage_id: str, index: int) -> Record | None:
        return next(iter(self._stages[stage_id].at([index])), None)


def joined(way: list[Record], lead: Record | None = None) -> Record:
    """The record that stands for a whole way: the `lead`, else the first that has not finished well, else the last."""
    lead = lead or next((each for each in way if each.outcome in _UNSETTLED), way[-1])
    return structs.replace(lead, way=way) if len(way) > 1 else lead


def _digest(value: Any) -> int:
    return hash(canonical_json(value))
