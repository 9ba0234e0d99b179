"""Splits a list into parts by a label, however many parts there are and however large each is."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import Any

from airflow_batch.expressions.streams import Array
from airflow_batch.services.spilling.items import ItemKey, columns_of, keyed_lines
from airflow_batch.services.spilling.queries import Batch, Key, Relation, sorted_lines, split_lines, tagged, untagged
from airflow_batch.services.spilling.scratch import Spool
from airflow_batch.values import encode_lines

_REMEMBERED_LABELS = 10_000


def partitions(items: Array, key: ItemKey, label_of: Callable[[Any], str]) -> Generator[tuple[str, Spool], None, None]:
    """Each label with its items, in the order of the labels. A part can be read until the next one is asked for.

    All labels are made before the first part is given, so one that cannot be made fails before any effect.
    """
    labels: dict[bytes, bytes] = {}

    def batches() -> Iterator[Batch]:
        for lines, (values,) in keyed_lines(items, [key]):
            if len(labels) > _REMEMBERED_LABELS:
                labels.clear()
            # 2 and 2.0 are equal, but give different labels, so it is their spelling that counts.
            spellings = split_lines(encode_lines(values))
            for spelling, value in dict(zip(spellings, values, strict=True)).items():
                if spelling not in labels:
                    labels[spelling] = label_of(value).encode()
            keys = list(map(labels.__getitem__, spellings))
            # A tag cannot hold a line break, and a label has no NUL or bytes that UTF-8 lacks.
            tags = [label.replace(b"\n", b"\xff") for label in keys]
            yield Batch([keys], tagged(tags, split_lines(lines)))

    def runs(chunks: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
        for tags, lines in map(untagged, chunks):
            stop = 0
            for tag, run in groupby(tags):
                start, stop = stop, stop + len(list(run))
                yield tag, b"\n".join([*lines[start:stop], b""])

    with closing(sorted_lines(Relation([Key()], batches))) as chunks:
        for tag, group in groupby(runs(chunks), itemgetter(0)):
            with Spool(columns_of(items)) as part:
                yield tag.replace(b"\xff", b"\n").decode(), part.fill(lines for _, lines in group)
