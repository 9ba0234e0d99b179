"""The limit on the distinct keys of records that are written to Parquet."""

import pytest

from airflow_batch.errors import LimitError
from airflow_batch.formats import parquet_schema
from tests.support.files import records, stored_list, write

ROWS = [{f"k{n}": n} for n in range(12)]


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(parquet_schema, "MAX_KEYS", 10)


@pytest.mark.parametrize(
    "rows",
    [ROWS, [{"by_id": row} for row in ROWS], [{"a": [row], "b": row} for row in ROWS[:5]]],
    ids=["at the top", "nested", "over several columns"],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_too_many_keys_are_refused(tmp_path, rows, is_stored):
    with pytest.raises(LimitError, match="more than 10 distinct keys"):
        write(tmp_path / "a.parquet", stored_list(tmp_path, rows, per_segment=2) if is_stored else rows)
    assert not (tmp_path / "a.parquet").exists()


def test_declared_columns_do_not_count(tmp_path):
    write(tmp_path / "a.parquet", ROWS, columns={f"k{n}": "integer" for n in range(12)})
    assert records(tmp_path / "a.parquet")[11]["k11"] == 11
    write(tmp_path / "b.parquet", [{"by_id": row} for row in ROWS], columns={"by_id": "string"})
    assert records(tmp_path / "b.parquet")[11] == {"by_id": '{"k11":11}'}
