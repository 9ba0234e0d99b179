"""Which of a reader's earlier records a redrive keeps, because their files can no longer be read as they were."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Struct, field

from airflow_batch.components.source import Piece, Source
from airflow_batch.engine.state.journal import RangeState, read_ranges
from airflow_batch.engine.state.plans import Plan
from airflow_batch.errors import BatchError
from airflow_batch.formats.chunk import Chunk, Malformed
from airflow_batch.lists.stored import Segment, StoredList
from airflow_batch.stats import Counts
from airflow_batch.store import Store
from airflow_batch.values import encode_lines


class Kept(Struct):
    """Where an earlier plan stored the records of one piece."""

    output: list[Segment]
    failures: list[Segment]
    before: Counts
    """How many good and malformed records come before the piece's own in those lists."""
    counts: Counts
    first_index: int
    """The index that the piece's first record had in its range."""
    findings: dict[str, Any]


class SourcePlan(Plan, omit_defaults=True):
    pieces: list[Piece] | None = None
    basis: str | None = None
    """Stands for the config and the earlier stages' outputs. Unlike the fingerprint, it ignores their stats."""
    kept: dict[int, Kept] = field(default_factory=dict)
    """The pieces, by number, that are copied from an earlier plan instead of being read."""


def by_origin(source: Source, plan: SourcePlan) -> dict[str | None, list[Piece]]:
    origins = defaultdict(list)
    for piece in plan.pieces or []:
        origins[source.origin_of(piece)].append(piece)
    return origins


def with_kept_pieces(
    store: Store, source: Source, previous: SourcePlan, surveyed: list[Piece], frozen: set[str | None], *, edited: bool
) -> tuple[list[Piece], dict[int, Kept]]:
    """The pieces of a new plan: those just `surveyed`, and the earlier ones of files that are gone or `frozen`."""
    before, now = set(by_origin(source, previous)), set(map(source.origin_of, surveyed))
    if edited and now and before.isdisjoint(now):
        return surveyed, {}  # The stage has been pointed at other files.
    names = {posixpath.basename(origin) for origin in now - before if origin}
    # A file that the glob has found again in another folder is read there.
    gone = {origin for origin in before - now if origin and posixpath.basename(origin) not in names}
    if not (origins := gone | (frozen & before)):
        return surveyed, {}

    states = read_ranges(store, previous)
    stored = previous.kept | {number: kept for state in states for number, kept in _pieces_in(state)}
    done = (bounds for bounds, state in zip(previous.ranges, states, strict=True) if state.is_done)
    were_read = {*stored, *(number for bounds in done for number in range(bounds.start, bounds.stop))}
    pieces: list[tuple[Piece, Kept | None]] = [
        (each, None) for each in surveyed if source.origin_of(each) not in origins
    ]
    for number, piece in enumerate(previous.pieces or []):
        if (origin := source.origin_of(piece)) in origins and (number in were_read or origin in frozen):
            if edited or number not in stored:
                raise BatchError(
                    f"{origin} has been moved or rewritten since this run read it, and the stage must now read its "
                    "files again. Put that file back as it was, or restart the run to go on without its records. "
                    "See docs/recovery.md#redrives."
                )
            pieces.append((piece, stored[number]))
    places = {origin: place for place, origin in enumerate(by_origin(source, previous))}
    pieces.sort(key=lambda pair: places.get(source.origin_of(pair[0]), len(places)))
    return [piece for piece, _ in pieces], {number: kept for number, (_, kept) in enumerate(pieces) if kept}


def _pieces_in(state: RangeState) -> Iterator[tuple[int, Kept]]:
    start = skipped = so_far = Counts()
    output: list[Segment] = []
    failures: list[Segment] = []
    findings: dict[int, dict[str, Any]] = defaultdict(dict)
    for commit in state.commits:
        output, failures = [*output, *filter(None, [commit.output])], [*failures, *filter(None, [commit.failures])]
        for number, found in commit.findings.items():
            findings[number] = found | findings[number]
        for number, end in commit.piece_ends.items():
            yield number, Kept(output, failures, start - skipped, end - start, start.done, findings[number])
            start = end
        if commit.piece_ends:  # The next piece begins in this commit at the earliest.
            output, failures, skipped = output[-1:], failures[-1:], so_far
        so_far += commit.counts


def kept_chunks(store: Store, kept: Kept) -> Iterator[Chunk]:
    """The piece's chunks, as its source would give them."""
    before, counts = kept.before, kept.counts
    failures = StoredList(store, kept.failures).between(before.failed, before.failed + counts.failed)
    records = chain.from_iterable(
        StoredList(store, kept.output).between(before.succeeded, before.succeeded + counts.succeeded)
    )
    index = kept.first_index
    for failure in chain.from_iterable(failures):
        yield from _chunks_of(islice(records, failure["index"] - index))
        yield Chunk(0, b"", [Malformed(0, failure["item"], failure["message"], failure["path"], failure["line"])])
        index = failure["index"] + 1
    yield from _chunks_of(records)
    yield Chunk(0, b"", findings=kept.findings)


def _chunks_of(records: Iterator[Any]) -> Iterator[Chunk]:
    while block := list(islice(records, 256)):
        yield Chunk(len(block), encode_lines(block))
