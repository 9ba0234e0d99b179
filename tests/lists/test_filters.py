"""What a filter keeps of a list is stored as flags, unless it is little, and reads like any other list."""

import random

import pytest

from airflow_batch.errors import StoreError
from airflow_batch.expressions import apply, bind, literal, parse_expression, struct
from airflow_batch.expressions.pushdown import list_pushdown
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import NO_PUSHDOWNS, Pushdowns, SegmentWriter
from airflow_batch.store import open_store
from tests.support.expressions import Blocks


def pushdown(text):
    source = Blocks(None)
    return list_pushdown(bind(apply(parse_expression(text), literal(source)), struct({})), source)


def written(folder, blocks, first, second):
    """The segment, what `first` keeps of it, and what `second` keeps of that."""
    store, first, second = open_store(str(folder), create=True), pushdown(first), pushdown(second)
    writer = SegmentWriter(store, "data", Pushdowns(lists=[(first, Pushdowns(lists=[(second, NO_PUSHDOWNS)]))]))
    for block in blocks:
        writer.add(block)
    kept = StoredList(store, [segment := writer.finish()]).precomputed(first.key)
    return segment, kept, kept.precomputed(second.key) or []


@pytest.mark.parametrize("seed", range(40))
def test_filters_of_filters_read_as_plain_lists_do(seed, tmp_path, limits):
    chance = random.Random(seed)
    limits(block_bytes=chance.choice([1, 60, 5000]))
    items = [{"a": chance.randrange(10), "b": chance.randrange(10), "text": "\r\n" * (n % 3)} for n in range(90)]
    size, a, b = chance.choice([1, 2, 7, 90]), chance.randrange(11), chance.randrange(11)
    blocks = [items[start : start + size] for start in range(0, 90, size)]
    segment, once, twice = written(tmp_path, blocks, f"[?a < `{a}`]", f"[?b < `{b}`]")
    expected = [item for item in items if item["a"] < a]
    assert (list(once), len(once), once.size) == (expected, len(expected), len(b"".join(once.lines())))
    assert list(twice) == [item for item in expected if item["b"] < b]
    assert [item for block in once.between(3, 20) for item in block] == expected[3:20]
    assert dict(segment.files()) == once.store.sizes("data")


def test_much_is_kept_as_flags_and_little_as_a_copy(tmp_path):
    _, most, few = written(tmp_path, [list(range(1000, 1100))], "[?@ >= `1010`]", "[?@ < `1012`]")
    assert (most.store.get(most.segments[0].key), list(few)) == (bytes(10) + b"\1" * 90, [1010, 1011])
    assert few.store.get(few.segments[0].key) == b"1010\n1011\n"


@pytest.mark.parametrize("lost", ["flags", "source"])
def test_a_file_that_is_cut_short_is_noticed(lost, tmp_path):
    segment, kept, _ = written(tmp_path, [list(range(100))], "[?@ >= `10`]", "[?@]")
    key = segment.key if lost == "source" else kept.segments[0].key
    kept.store.put(key, kept.store.get(key)[:50])
    with pytest.raises(StoreError, match=f"{key} is missing or cut short"):
        list(kept)
