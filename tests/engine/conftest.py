import pytest

from tests.support.files import cut_small


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def small_sizes(limits):
    """A few dozen records then take every path that millions do: stored lists, segments, pushdowns and ranges."""
    limits(block_bytes=50, inline_bytes=40, pushdown_bytes=40, segment_bytes=100)
    limits(loop_bytes_per_task=100, source_bytes_per_task=100)
    with cut_small(64, 120):
        yield


@pytest.fixture
def checkpoint_every(limits):
    return lambda seconds: limits(checkpoint_seconds=seconds)
