"""Which of two runs is the newer one."""

from datetime import datetime

from msgspec import Struct


def milliseconds(moment: str | float) -> int:
    """Since 1970, for a time in ISO 8601 or in seconds."""
    return round((datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else moment) * 1000)


class Age(Struct, frozen=True):
    """A run's place among the others. Both times are in milliseconds."""

    start: int
    """When the run first started. A restart keeps it, so it also tells the run from any other."""
    end: int | None = None
    """The end of its data interval, or its start if that came first."""

    def is_newer_than(self, other: "Age") -> bool:
        if self.end is None or other.end is None or self.end == other.end:
            return self.start > other.start
        return self.end > other.end

    def newer_rows(self) -> str:
        """The same comparison in SQL: a condition for the rows whose `run_start` and `run_end` are of a newer run."""
        end = "NULL" if self.end is None else self.end
        return f"CASE WHEN run_end != {end} THEN run_end > {end} ELSE run_start > {self.start} END"

    def covers(self, other: "Age") -> bool:
        """Whether this run is newer than every run that the other one is newer than."""
        is_alike = (self.end is None) == (other.end is None)
        return is_alike and self.start >= other.start and (self.end or 0) >= (other.end or 0)


class Use(Struct, frozen=True):
    """A run's use of a watermark or a ledger."""

    run_id: str
    age: Age
    at: int
    """In milliseconds. What another run has read since then is no older than what this one had."""
