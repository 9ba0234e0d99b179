from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_batch.columns import Column
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.formats.files import FileError
from airflow_batch.formats.records import UnwritableError
from tests.support.files import context, cut_small, read, read_table, records, stored_list, write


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


@pytest.mark.parametrize("values", [[1, "x"], [1.5, True], [10**80], [{}], [[1], ["x"]]], ids=str)
def test_what_parquet_would_change_is_refused(tmp_path, values):
    with pytest.raises(UnwritableError, match=r"column 'a.*string"):
        write(tmp_path / "a.parquet", [{"a": value} for value in values])


def test_int96_times_keep_their_years_and_their_nanoseconds(tmp_path):
    columns = {"far": [datetime(9999, 12, 31), datetime(1, 1, 1)], "fine": pa.array([-1, None], pa.timestamp("ns"))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    found, _, types = read_table(tmp_path / "a.parquet")
    assert found == [
        {"far": "9999-12-31T00:00:00", "fine": "1969-12-31T23:59:59.999999999"},
        {"far": "0001-01-01T00:00:00", "fine": None},
    ]
    assert types == {"far": Column("timestamp", 6), "fine": Column("timestamp", 9)}


def test_nanoseconds_are_read_at_any_depth(tmp_path):
    inner = pa.struct({"at": pa.timestamp("ns", "Europe/Berlin"), "took": pa.duration("ns"), "f": pa.float32()})
    columns = {
        "clock": pa.array([1], pa.time64("ns")),
        "events": pa.array([[{"at": 1, "took": 1, "f": 0.1}, None]], pa.list_(inner)),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.time64("ns"))),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    event = {"at": "1970-01-01T01:00:00.000000001+01:00", "took": "PT0.000000001S", "f": 0.1}
    clock = "00:00:00.000000001"
    assert records(tmp_path / "a.parquet") == [{"clock": clock, "events": [event, None], "map": {"k": clock}}]


def test_a_bad_value_fails_its_row_alone(tmp_path):
    columns = {"text": pa.array([b"\xff", b"a", b"b"]).view(pa.string()), "day": pa.array([0, 10**8, 0], pa.date32())}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    found, failures = read(tmp_path / "a.parquet")
    assert (found, [failure["line"] for failure in failures]) == ([{"text": "b", "day": "1970-01-01"}], [1, 2])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2.5, 0.001, Decimal("3.33333333333333333333")], pa.decimal128(38, 20)),
        ([1, 2**64], pa.decimal128(38, 0)),
        ([2**53 + 1, 0.5], pa.decimal128(38, 1)),
        ([Decimal("1.00000000000000000001"), 1e-50], pa.decimal256(76, 50)),
        ([[0.25], [Decimal("12345678901234567.5"), None]], pa.list_(pa.decimal128(38, 2))),
        ([1, None, 1.5], pa.float64()),
        ([None, "x"], pa.string()),
        ([{"k": None}, {"k": 1}], pa.struct({"k": pa.int64()})),
    ],
    ids=str,
)
def test_a_later_value_widens_the_type(tmp_path, values, expected):
    data = [{"a": value} for value in values]
    write(tmp_path / "a.parquet", stored_list(tmp_path, data, per_segment=1))
    assert pq.read_schema(tmp_path / "a.parquet").types == [expected]
    assert records(tmp_path / "a.parquet") == data


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (Column("decimal", 4, 2), 123.4),
        (Column("decimal", 4, 2), 1e-50),
        (Column("decimal", 4, 2), 0.125),
        (Column("decimal", 38, 2), 2**128),
        (Column("date"), "infinity"),
    ],
    ids=str,
)
def test_a_value_that_its_known_type_cannot_hold_is_refused(tmp_path, column, value):
    data = stored_list(tmp_path, [{"a": value}], {"a": column})
    with pytest.raises(UnwritableError, match=r"column 'a'.*Declare it as a string"):
        write(tmp_path / "a.parquet", data)
    write(tmp_path / "a.parquet", data, columns={"a": "string"})
    assert records(tmp_path / "a.parquet") == [{"a": str(value)}]


def test_a_file_of_only_nulls_leaves_a_column_its_type(tmp_path):
    for name, day in {"a": None, "b": date(2026, 1, 2)}.items():
        pq.write_table(pa.table({"day": [day]}), tmp_path / f"{name}.parquet")
    assert read_table(tmp_path / "*.parquet")[2] == {"day": Column("date")}


def test_a_json_column_may_hold_anything(tmp_path):
    data = [{"a": value} for value in ({"k": [1, "x"]}, {}, "text", Decimal("0.1234567890123456789"), None)]
    write(tmp_path / "a.parquet", stored_list(tmp_path, data, {"a": Column("json")}))
    assert read_table(tmp_path / "a.parquet") == (data, [], {"a": Column("json")})
