from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.formats.files import FileError
from airflow_batch.formats.records import UnwritableError
from tests.support.files import context, cut_small, read, records, write


def test_values_become_json(tmp_path):
    columns = {
        "price": [Decimal("19.90")],
        "blob": [b"\0\xff"],
        "at": pa.array([1_000_000_001], pa.timestamp("ns", "UTC")),
        "single": pa.array([0.1], pa.float32()),
        "map": pa.array([[(1, date(2026, 1, 2))]], pa.map_(pa.int8(), pa.date32())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    at = "1970-01-01T00:00:01.000000001+00:00"
    expected = {"price": 19.9, "blob": "AP8=", "at": at, "single": 0.1, "map": {"1": "2026-01-02"}}
    assert records(tmp_path / "a.parquet") == [expected]


def test_row_groups_are_pieces_and_a_nan_keeps_its_row_number(tmp_path):
    values = [float("nan") if index == 70 else index for index in range(100)]
    pq.write_table(pa.table({"Value": values}), tmp_path / "a.parquet", row_group_size=10)
    with cut_small(64, 1):
        assert len(ReadFile(path="a.parquet").survey(context(tmp_path))) == 10
        found, [failure] = read(tmp_path / "a.parquet", columns={"value": "number"})
    assert found == [{"value": index} for index in range(100) if index != 70]
    assert (failure["index"], failure["line"]) == (70, 71)
    assert "NaN" in failure["message"]


def test_a_cut_off_file_is_an_error(tmp_path):
    write(path := tmp_path / "a.parquet", [{"a": 1}])
    for content in (b"", path.read_bytes()[:-1], path.read_bytes()[:4] + path.read_bytes()[40:]):
        with pytest.raises(FileError, match="cut off or damaged"):
            read(path, content)


def test_types_are_taken_from_all_records(tmp_path):
    data = [{"n": 1, "tags": []}] * 600 + [{"n": 1.5, "tags": [{"k": "x"}], "late": True}]
    write(tmp_path / "a.parquet", data)
    assert records(tmp_path / "a.parquet") == [{"late": None} | record for record in data]


def test_declared_types_are_stored(tmp_path):
    columns = {"day": "date", "at": "date", "n": "integer", "any": "string"}
    write(
        tmp_path / "a.parquet",
        [{"day": "2026-01-02", "at": "2026-01-02T03:00Z", "n": "7", "any": [1]}],
        columns=columns,
    )
    types = [pa.date32(), pa.timestamp("us", "UTC"), pa.int64(), pa.string()]
    assert pq.read_schema(tmp_path / "a.parquet").types == types


@pytest.mark.parametrize("values", [[1, "x"], [1.5, True], [2**64], [0.5, 2**53 + 1], [{}], [[1], ["x"]]], ids=str)
def test_what_parquet_would_change_is_refused(tmp_path, values):
    with pytest.raises(UnwritableError, match=r"column 'a.*string"):
        write(tmp_path / "a.parquet", [{"a": value} for value in values])
