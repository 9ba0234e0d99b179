import pytest

SMALL_SIZES = {
    "engine.pushdown.WORTHWHILE_BYTES": 40,
    "engine.stages.cutting.BYTES_WORTH_A_TASK": 100,
    "engine.stages.source.BYTES_WORTH_A_TASK": 100,
    "engine.stages.source.SEGMENT_BYTES": 60,
    "formats.text.BLOCK_SIZE": 64,
    "formats.text.PIECE_SIZE": 120,
    "lists.packing.INLINE_BYTES": 40,
    "lists.stored.BLOCK_BYTES": 50,
    "lists.writing.BLOCK_BYTES": 50,
    "lists.writing.INLINE_BYTES": 40,
    "lists.writing.SEGMENT_BYTES": 300,
}


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def small_sizes(monkeypatch):
    """A few dozen records then take every path that millions do: stored lists, segments, taps and ranges."""
    for name, size in SMALL_SIZES.items():
        monkeypatch.setattr(f"airflow_batch.{name}", size)


@pytest.fixture
def checkpoint_every(monkeypatch):
    return lambda seconds: monkeypatch.setattr("airflow_batch.engine.loop.record_loop.CHECKPOINT_SECONDS", seconds)
