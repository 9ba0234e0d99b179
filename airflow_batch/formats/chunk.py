"""What every reader yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch


@dataclass(frozen=True)
class Malformed:
    """A line or row that could not be read."""

    position: int
    """How many lines or rows of its chunk, good or malformed, come before it."""
    text: str
    message: str
    path: str
    line: int


@dataclass(frozen=True)
class Chunk:
    """A few dozen KB of good records, or a batch of them, and the malformed ones among them."""

    count: int
    lines: bytes
    """Exactly `count` checked JSON values, each followed by its only line feed."""
    malformed: Sequence[Malformed] = ()
    findings: Mapping[str, Any] = field(default_factory=dict)
    """A little JSON about what has been read, such as its columns. Of two with one key, the first is kept."""
    short_numbers: bool = False
    """Floats are known to hold all the numbers in `lines`."""
    batch: "ColumnBatch | None" = None
    """The records as columns, in the place of `lines`. Only a reader that was asked for batches gives one."""

    def failures_from(self, index: int, stage_id: str) -> list[dict[str, Any]]:
        """Its entries in `stages.ID.failures`, if its first row has this index."""
        return [
            {
                "index": index + row.position,
                "item": row.text,
                "stage": stage_id,
                "type": "MalformedRecord",
                "message": row.message,
                "path": row.path,
                "line": row.line,
            }
            for row in self.malformed
        ]
