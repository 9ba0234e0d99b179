"""What `try` has seen of a run: each stage's step, and for a loop each record's steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from airflow_batch.pipeline import Stage


@dataclass
class Step:
    """One stage, for the run or for one record."""

    stage: Stage
    began: bool = False
    """False if its `when` was false, or if it was stopped."""
    ended: bool = False
    """A step that began and never ended has dropped its record, or has found its budget spent."""
    output: Any = None
    keeps_value: bool = False
    error: str | None = None
    sent: list[Any] = field(default_factory=list)
    """The config of each call that was withheld or mocked."""
    is_mocked: bool = False
    is_cut: bool = False
    """It has more items than were taken."""
    lacks: str | None = None
    """The stage for want of whose output this one was stopped."""
    records: dict[int, "RecordTrace"] = field(default_factory=dict)
    groups: list["Step"] = field(default_factory=list)
    """Of a loop: the calls of its bulk stages that were withheld or mocked."""
    stats: dict[str, Any] | None = None
    failures: list[dict[str, Any]] | None = None
    notes: list[str] = field(default_factory=list)
    """Of a loop: what was decided about earlier runs' work."""
    total: int | None = None
    """Of a loop: how many items it was given."""
    allowed_failures: float = 0

    def stop_within(self) -> str | None:
        """Of a loop: the stage for want of whose output one of its records was stopped."""
        return next((record.lacks for record in self.records.values() if record.lacks), None)

    def failed_records(self) -> int:
        """Of a loop outside loops."""
        return len(self.failures or ()) if self.stage.loop_stages else 0


@dataclass
class RecordTrace:
    item: Any
    value: Any
    steps: dict[str, Step] = field(default_factory=dict)
    error: str | None = None
    """Why it had failed before its first stage, as one does that is blocked by an earlier record."""

    @property
    def lacks(self) -> str | None:
        return next((cause for step in self.steps.values() if (cause := step.lacks or step.stop_within())), None)


class Unknowns:
    """The texts that stand for the outputs of calls that were withheld."""

    def __init__(self) -> None:
        self._stages: dict[str, str] = {}

    def output_of(self, stage_id: str) -> str:
        self._stages[text := f"<output of {stage_id}>"] = stage_id
        return text

    def on_the_way(self, value: Any, names: tuple[str, ...], *, or_within: bool) -> str | None:
        """The stage whose unknown output these names lead into or, with `or_within`, lead to a holder of."""
        for name in names:
            if isinstance(value, str) and value in self._stages:
                return self._stages[value]
            value = value.get(name) if isinstance(value, dict) else None
        return next(self._within(value), None) if or_within and self._stages else None

    def _within(self, value: Any) -> Iterator[str]:
        if isinstance(value, str) and value in self._stages:
            yield self._stages[value]
        elif isinstance(value, dict | list):
            for member in value.values() if isinstance(value, dict) else value:
                yield from self._within(member)
