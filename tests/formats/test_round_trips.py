"""Values of every type survive each pair of formats."""

import csv
import io
from datetime import UTC
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.formats.arrow_json import python_values
from airflow_batch.formats.foreign import to_json
from airflow_batch.formats.options import WriteOptions
from airflow_batch.formats.records import UnwritableError
from airflow_batch.formats.registry import load_format, settled
from airflow_batch.lists import arrays
from airflow_batch.values import decode, exact_number, to_text
from tests.support.files import read_table, records, stored_list, write
from tests.support.running import run, stage

TEXT = st.text('a ,"\\\n\t[]{}é=-null', max_size=6)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
ARROW_TYPES = {
    pa.string(): TEXT,
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): FLOATS,
    pa.bool_(): st.booleans(),
    pa.decimal128(12, 2): st.decimals(-(10**9), 10**9, places=2),
    pa.decimal128(38, 18): st.decimals(-(10**9), 10**9, places=18),
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.timestamp("us"): st.datetimes(),
    pa.timestamp("us", "UTC"): st.datetimes(timezones=st.just(UTC)),
    pa.timestamp("ns", "UTC"): st.integers(-(2**62), 2**62),
    pa.binary(): st.binary(max_size=4),
}
DECLARED = {
    "string": TEXT.map(str.strip).filter(bool),
    "integer": st.integers(-(10**25), 10**25),
    "number": st.floats(-1e20, 1e20).map(lambda number: round(number, 20))
    | st.decimals(-(10**9), 10**9, places=18).map(exact_number),
    "boolean": st.booleans(),
    "date": st.datetimes().map(to_json),
}
TYPES = {kind: kind for kind in DECLARED}


def rows_of(strategies):
    nullable = {str(name): st.none() | values for name, values in strategies.items()}
    return st.lists(st.fixed_dictionaries(nullable), min_size=1, max_size=4)


def typed_records(path):
    """What a stage that reads the file hands to the next one."""
    found, failures, columns = read_table(path, columns=TYPES if path.suffix == ".csv" else None)
    assert failures == []
    return stored_list(path.parent, found, columns, per_segment=2)


@pytest.mark.parametrize("source", ["parquet", "csv", "jsonl"])
@settings(derandomize=True, max_examples=20, deadline=None)
@given(data=rows_of(DECLARED))
def test_values_survive_each_pair_of_formats(tmp_path_factory, source, data):
    folder = tmp_path_factory.getbasetemp()
    write(folder / f"source.{source}", data, escape_formulas=False)
    passed_on = typed_records(folder / f"source.{source}")
    for sink in ("parquet", "csv", "jsonl"):
        write(folder / f"sink.{sink}", passed_on, escape_formulas=False)
        assert list(typed_records(folder / f"sink.{sink}")) == data


@settings(derandomize=True, max_examples=40, deadline=None)
@given(rows=rows_of(ARROW_TYPES))
def test_a_copy_of_parquet_has_the_same_types_and_values(tmp_path_factory, rows):
    folder = tmp_path_factory.getbasetemp()
    table = pa.Table.from_pylist(rows, pa.schema({str(kind): kind for kind in ARROW_TYPES}))
    pq.write_table(table, folder / "original.parquet")
    write(folder / "copy.parquet", typed_records(folder / "original.parquet"))
    assert pq.read_table(folder / "copy.parquet").equals(table)
    for column in (column.combine_chunks() for column in table.columns):
        if (plain := arrays.plain(column)) is not None:
            quick = [decode(text or "null") for text in arrays.json_texts(plain).to_pylist()]
            assert repr(quick) == repr(arrays.values_of(plain))
            assert repr(quick) == repr(to_json(python_values(column)))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    rows=st.lists(st.tuples(*[st.none() | st.integers() | TEXT | st.just("null") | st.just([1])] * 2), max_size=3),
    extension=st.sampled_from(["csv", "tsv"]),
)
def test_csv_from_a_stored_list_is_what_the_csv_module_reads(tmp_path_factory, rows, extension):
    path, data = tmp_path_factory.getbasetemp() / f"a.{extension}", [{"a": a, "b": b} for a, b in rows]
    stored = stored_list(path.parent, data)
    write(path, data)
    expected = path.read_bytes()
    write(path, stored)
    assert path.read_bytes() == expected
    write(path, stored, escape_formulas=False)
    found = csv.reader(io.StringIO(path.read_bytes().decode(), newline=""), delimiter=",\t"[extension == "tsv"])
    assert list(found)[1:] == [["" if value is None else to_text(value) for value in row] for row in rows]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_late_key_is_written_and_a_late_mistake_is_named(tmp_path, name):
    data = [{"a": "x"}] * 5 + [{"a": "y", 'la"te': "z"}]
    assert write(tmp_path / name, stored_list(tmp_path, data, per_segment=2))["count"] == 6
    assert [record['la"te'] or None for record in records(tmp_path / name)] == [None] * 5 + ["z"]
    with pytest.raises(UnwritableError, match="record 6 is 1"):
        write(tmp_path / name, stored_list(tmp_path, [*data, 1], per_segment=2))


@pytest.mark.parametrize("extension", ["csv", "jsonl", "json", "parquet", "xlsx"])
def test_a_column_that_no_record_has_is_an_error(tmp_path, extension):
    data = stored_list(tmp_path, [{"id": 1}] * 3 + [{"amount": 2}], per_segment=1)
    with pytest.raises(UnwritableError, match=r"'amout', which no record has\. Did you mean 'amount'"):
        write(tmp_path / f"a.{extension}", data, columns=["id", "amout"])
    assert write(tmp_path / f"a.{extension}", data, columns=["id", "amount"])["count"] == 4
    assert write(tmp_path / f"a.{extension}", [], columns=["amout"])["count"] == 0


def test_settled_options_give_every_part_the_same_schema():
    options = settled([{"a": 1}, {"a": 1.5, "b": "x"}], WriteOptions("parquet"))
    load_format("parquet").write([{"a": 1}], stream := io.BytesIO(), options)
    assert pq.read_schema(stream).types == [pa.float64(), pa.string()]


def test_types_pass_from_a_reader_to_parquet_in_a_pipeline(tmp_path):
    stages = [
        stage("read", "read_file", {"path": "a.csv", "columns": {"n": "number", "day": "date", "at": "date"}}),
        stage("save", "write_file", {"data": "{{stages.read.output}}", "path": "a.parquet"}),
    ]
    content = "n,day,at\n12345678901234567.89,31.01.2026,2026-01-31 10:00Z\n"
    run({"stages": stages}, tmp_path, files={"a.csv": content})
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.schema.types == [pa.decimal128(38, 2), pa.date32(), pa.timestamp("us", "UTC")]
    assert table["n"].to_pylist() == [Decimal("12345678901234567.89")]
