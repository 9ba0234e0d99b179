import json
import random
from pathlib import Path

import pytest

from airflow_batch.errors import StoreError
from airflow_batch.limits import Limits
from airflow_batch.lists.packing import pack, unpack
from airflow_batch.lists.streaming import json_within
from airflow_batch.lists.writing import stored
from airflow_batch.store import open_store
from tests.support.running import plain

INLINE_BYTES = Limits().inline_bytes


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path), create=True)


@pytest.mark.parametrize("seed", range(10))
def test_any_part_of_a_stored_list_is_that_of_the_plain_one(seed, store, limits):
    chance = random.Random(seed)
    limits(block_bytes=chance.randint(1, 300), segment_bytes=chance.randint(1, 300))
    items = [chance.choice([None, n, 2**70, "a\n\u2028" * n, {"b": [n]}]) for n in range(chance.randrange(80))]
    kept = stored(items, store, "here")
    assert (len(kept), list(kept), plain(kept)) == (len(items), items, items)
    for _ in range(50):
        start, stop = sorted(chance.choices(range(len(items) + 2), k=2))
        assert [item for block in kept.between(start, stop) for item in block] == items[start:stop]


@pytest.mark.parametrize("size", range(INLINE_BYTES - 6, INLINE_BYTES))
def test_a_list_at_the_edge_of_travelling_inline(size, store):
    assert list(unpack(pack(["x" * size], store, "here"), store)) == ["x" * size]


def test_long_lists_inside_a_value_stay_where_they_are(store):
    long, short = list(range(30_000)), [1]
    value = {"a": [0, stored(long, store, "long")], "b": stored(short, store, "short")}
    packed = pack(value, store, "packed")
    assert store.sizes("packed") == {}
    assert plain(unpack(packed, store)) == {"a": [0, long], "b": short}
    assert json_within(value, 1000) is None
    assert json.loads(json_within(value["b"], 3)) == short


@pytest.mark.parametrize("left", [None, b"", b"1\n", b"1\n2"])
def test_a_file_that_is_cut_short_is_never_a_shorter_list(left, store):
    kept = stored([1, 2], store, "here")
    path = Path(store.address(kept.segments[0].key))
    path.unlink() if left is None else path.write_bytes(left)
    with pytest.raises(StoreError, match=r"\[batch\] work_store"):
        list(kept)
