"""A component whose records are read in pieces, which tasks can read side by side."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from airflow_batch.columns import Columns
from airflow_batch.components.base import Component, Report, StageContext, Traits
from airflow_batch.errors import BatchError, plural
from airflow_batch.formats.chunk import Chunk
from airflow_batch.stats import Counts


@dataclass(frozen=True)
class Piece:
    """A part of a source that can be read alone."""

    size: int
    """Roughly its bytes, by which pieces are shared among tasks."""
    where: dict[str, Any]
    """JSON that tells `read` all it needs, and that differs if the source has changed."""


def add_findings(known: dict[str, Any], further: Mapping[str, Any]) -> None:
    for key, value in further.items():
        known.setdefault(key, value)


class MalformedSourceError(BatchError):
    """A source has more malformed records than it may."""

    @classmethod
    def of(cls, count: int, limit: int, failures: Sequence[dict[str, Any]]) -> "MalformedSourceError":
        listed = "".join(f"\n  {each['path']}, line {each['line']}: {each['message']}" for each in failures[:5])
        return cls(f"{count:,} malformed {plural('record', count)}, and max_failed_records is {limit}:{listed}")


class Source(Component):
    reports: ClassVar[tuple[str, ...]] = ("output", "stats", "failures")
    runner: ClassVar[str | type] = "airflow_batch.engine.stages.source:SourceRunner"

    max_failed_records: int = Field(default=0, ge=-1)
    """The stage fails once more than this many lines or rows are malformed; -1 is no limit."""

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(waits=True)

    @property
    def allowed_failures(self) -> int:
        """How many failures the whole stage may have; -1 is no limit."""
        return self.max_failed_records

    @abstractmethod
    def survey(self, context: StageContext) -> list[Piece]:
        """The pieces, in order. Raises `NotReadyError` while it is waiting for the source to appear."""

    @abstractmethod
    def read(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        """A piece's chunks, the same ones each time. Fails if the source has changed since the survey."""

    def read_batches(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        """The same records as `read` gives, in chunks that may have a `batch` in the place of their `lines`."""
        return self.read(piece, context)

    def gains_from_batches(self, pieces: list[Piece]) -> bool:
        """Whether these pieces are better read with `read_batches`."""
        return False

    def columns_of(self, findings: Mapping[str, Any]) -> Columns | None:
        """The records' columns, if they are rows of a table, from the `Chunk.findings` of all pieces."""
        return None

    def error_in(self, findings: Mapping[str, Any]) -> BatchError | None:
        """A fault that shows only in the findings of all pieces together. Of two with one key, the first is kept."""
        return None

    def origin_of(self, piece: Piece) -> str | None:
        """The path of the file that a piece is part of. A redrive keeps the records of files that were moved away."""
        return None

    @abstractmethod
    def was_rewritten(self, pieces: list[Piece], context: StageContext) -> bool:
        """Whether any of what these pieces came from is still there but has changed, so that a redrive reads anew."""

    def run(self, context: StageContext) -> Report:
        """Reads every piece here and now, as a stage in a loop does."""
        return self.report_of((chunk for piece in self.survey(context) for chunk in self.read(piece, context)), context)

    def report_of(self, chunks: Iterable[Chunk], context: StageContext) -> Report:
        started, total, failed = time.monotonic(), 0, 0
        records, failures = context.new_list(), context.new_list()
        findings: dict[str, Any] = {}
        for chunk in chunks:
            records.add_lines(chunk.lines, chunk.count)
            failures.extend(found := chunk.failures_from(total, context.stage_id))
            total += chunk.count + len(found)
            failed += len(found)
            add_findings(findings, chunk.findings)
            if 0 <= self.allowed_failures < failed:
                raise MalformedSourceError.of(failed, self.max_failed_records, found)
        if error := self.error_in(findings):
            raise error
        stats = Counts(total - failed, failed).stats(total, time.monotonic() - started)
        return Report(records.finish(self.columns_of(findings)), stats, failures.finish())
