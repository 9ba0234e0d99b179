"""What can become of a record, and the counts of that which `stages.ID.stats` holds."""

from typing import Any

from msgspec import Struct

# A record's outcome is one byte, called its mark, in memory and in the work store.
PENDING, SUCCEEDED, FAILED, FILTERED, UNPROCESSED = b"\0sfxu"


class Counts(Struct, frozen=True):
    succeeded: int = 0
    failed: int = 0
    filtered: int = 0

    @classmethod
    def of(cls, marks: bytes | bytearray) -> "Counts":
        return cls(marks.count(SUCCEEDED), marks.count(FAILED), marks.count(FILTERED))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.succeeded + other.succeeded, self.failed + other.failed, self.filtered + other.filtered)

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(self.succeeded - other.succeeded, self.failed - other.failed, self.filtered - other.filtered)

    def __str__(self) -> str:
        return f"{self.succeeded:,} succeeded, {self.failed:,} failed, {self.filtered:,} filtered"

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.filtered

    def stats(self, total: int, elapsed: float) -> dict[str, Any]:
        return {
            "total": total,
            "succeeded": self.succeeded,
            "failed": self.failed,
            "filtered": self.filtered,
            "unprocessed": total - self.done,
            "elapsed_seconds": round(elapsed, 3),
        }


STATS = tuple(Counts().stats(0, 0))
"""The members of `stages.ID.stats`."""
