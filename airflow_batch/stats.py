"""What can become of a record, and the counts of that which `stages.ID.stats` holds."""

from operator import add, sub
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

# A record's outcome is one byte, called its mark, in memory and in the work store.
PENDING, SUCCEEDED, FAILED, FILTERED, UNPROCESSED = b"\0sfxu"
PARTIAL = ord("p")
"""The record succeeded, but a nested loop tolerated failures, so a redrive takes it up again."""
SKIPPED = ord("k")
"""An earlier run has done the record."""
CACHED = ord("c")
"""An earlier run has done the record, and its result from then is in the output."""
NO_KEY, KNOWN = b"!?"
"""Only a plan has these: a record that will fail for want of a key, and one to run that inherits its `record.key`."""
IN_OUTPUT = bytes([SUCCEEDED, PARTIAL, CACHED])
"""The marks of the records that have a result."""


class Counts(Struct, frozen=True):
    succeeded: int = 0
    failed: int = 0
    filtered: int = 0
    skipped: int = 0

    @classmethod
    def of(cls, marks: bytes | bytearray) -> "Counts":
        count = marks.count
        if (succeeded := count(SUCCEEDED)) == len(marks):
            return cls(succeeded)
        return cls(succeeded + count(PARTIAL), count(FAILED), count(FILTERED), count(SKIPPED) + count(CACHED))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*map(sub, astuple(self), astuple(other)))

    def __str__(self) -> str:
        skipped = f", {self.skipped:,} skipped" if self.skipped else ""
        return f"{self.succeeded:,} succeeded, {self.failed:,} failed, {self.filtered:,} filtered{skipped}"

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.filtered + self.skipped

    def stats(self, total: int, elapsed: float, *, remembers: bool = False) -> dict[str, Any]:
        return {
            "total": total,
            "succeeded": self.succeeded,
            "failed": self.failed,
            "filtered": self.filtered,
            **({"skipped": self.skipped} if remembers or self.skipped else {}),
            "unprocessed": total - self.done,
            "elapsed_seconds": round(elapsed, 3),
        }


STATS = tuple(Counts().stats(0, 0))
"""The members of `stages.ID.stats`. A loop that remembers also has `skipped`."""
