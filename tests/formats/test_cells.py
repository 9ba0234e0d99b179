from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.formats.cells import CellError, Cells
from airflow_batch.formats.files import FileError
from airflow_batch.formats.findings import COMMA, POINT
from airflow_batch.formats.foreign import to_json
from airflow_batch.values import NotJSONError
from tests.support.files import cut_small, records, write


@pytest.mark.parametrize(
    ("kind", "text", "options", "expected"),
    [
        ("number", "299", {}, 299),
        ("number", "49,5", {}, 49.5),
        ("number", "0,125", {}, 0.125),
        ("number", "3.142", {}, 3.142),
        ("number", "1.234,5", {}, 1234.5),
        ("number", "1,234,567", {}, 1234567),
        ("number", "12,34,567.5", {}, 1234567.5),
        ("number", "\u22121\u00a0234,5", {}, -1234.5),
        ("number", "1,234", {"decimal": ","}, 1.234),
        ("number", "1,234", {"decimal": "."}, 1234),
        ("number", "1.234", {"decimal": ","}, 1234),
        ("number", " ", {}, None),
        ("number", "(30.00)", {}, -30.0),
        ("number", "(1.234,50)", {}, -1234.5),
        ("number", "12,50-", {}, -12.5),
        ("integer", "7 -", {}, -7),
        ("number", "12.345.678.901.234.567,89", {}, Decimal("12345678901234567.89")),
        ("date", "2026-01-02 10:00:00.00000012Z", {}, "2026-01-02T10:00:00.000000120+00:00"),
        ("date", "1772359200", {"date_format": "%s"}, "2026-03-01T10:00:00+00:00"),
        ("number", "$1,249.50", {}, 1249.5),
        ("number", "1.249,50\u00a0€", {}, 1249.5),
        ("number", "-$3.00", {}, -3.0),
        ("number", "$-3.00", {}, -3.0),
        ("number", "($3.00)", {}, -3.0),
        ("number", " $   (3.00)", {}, -3.0),
        ("number", "(3,00 €)", {}, -3.0),
        ("number", "3,00- €", {}, -3.0),
        ("number", " $ -   ", {}, 0),
        ("number", "R$ 1.249,50", {}, 1249.5),
        ("number", "CHF 1'249.50", {}, 1249.5),
        ("number", "12,50 zł", {}, 12.5),
        ("number", "€ 49,-", {}, 49.0),
        ("number", "49.-", {}, 49.0),
        ("integer", "¥1,200", {"decimal": "."}, 1200),
        ("datetime", "2026-01-31 09:30:00", {}, "2026-01-31T09:30:00"),
        ("datetime", "31.01.2026", {}, "2026-01-31T00:00:00"),
        ("integer", "NULL", {}, None),
        ("integer", "007", {}, 7),
        ("integer", "12.0", {}, 12),
        ("integer", "12345678901234567890123", {}, 12345678901234567890123),
        ("boolean", "TRUE", {}, True),
        ("boolean", "no", {}, False),
        ("string", "null", {}, "null"),
        ("date", "2026-01-02", {}, "2026-01-02"),
        ("date", "2026/1/2", {}, "2026-01-02"),
        ("date", "31.01.2026", {}, "2026-01-31"),
        ("date", "02/02/2026", {}, "2026-02-02"),
        ("date", "Jan 2, 2026", {}, "2026-01-02"),
        ("date", "1/31/2026 1:05 PM", {}, "2026-01-31T13:05:00"),
        ("date", "2026-01-02 10:00Z", {}, "2026-01-02T10:00:00+00:00"),
        ("date", "01/02/2026", {"date_format": "%d/%m/%Y"}, "2026-02-01"),
        ("date", "2026-01-02", {"date_format": "%d/%m/%Y"}, "2026-01-02"),
    ],
)
def test_one_reading_is_read(kind, text, options, expected):
    assert repr(Cells(kind, **options).convert(text)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "text", "options", "message"),
    [
        ("number", "1,234", {}, "1234 or 1.234: give decimal"),
        ("number", "1.234", {"trusts_point": False}, "give decimal"),
        ("number", "49,5", {"decimal": "."}, "not a number"),
        ("number", "1,23,4", {}, "not a number"),
        ("number", "NaN", {}, "not a number.*null_values"),
        ("number", "1_000", {}, "not a number"),
        ("number", "1.249 €", {}, "1.249 or 1249: give decimal"),
        ("number", "12€50", {}, "not a number"),
        ("number", "$5€", {}, "not a number"),
        ("number", "$5", {"reads_currency": False}, "has a currency"),
        ("number", "$", {}, "not a number"),
        ("number", "12 KGS", {}, "not a number"),
        ("number", "1e999", {}, "too large"),
        ("integer", "1.5", {}, "not a whole number"),
        ("boolean", "maybe", {}, "not true or false"),
        ("date", "01/02/2026", {}, "2026-01-02 or 2026-02-01: give date_format"),
        ("date", "03.02.2026", {}, '"%d.%m.%Y" or "%m.%d.%Y"'),
        ("date", "3/2/26 1:05 PM", {}, '"%d/%m/%y %I:%M %p"'),
        ("date", "2026-01-05 EST", {"date_format": "%Y-%m-%d %Z"}, "does not match"),
        ("number", "(-30)", {}, "not a number"),
        ("number", "-30-", {}, "not a number"),
        ("integer", "1.000", {}, "give decimal"),
        ("date", "31/01/26", {}, "give date_format"),
        ("date", "46037", {}, "serial number"),
        ("date", "2026-02-30", {}, "not a date"),
        ("date", "01/31/2026", {"date_format": "%d/%m/%Y"}, "does not match"),
    ],
)
def test_anything_else_is_refused(kind, text, options, message):
    with pytest.raises(CellError, match=message):
        Cells(kind, **options).convert(text)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([*"10.,-e \n", "234", "null", "1.234", "7" * 16]), max_size=4).map("".join),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["number", "integer", "string"]),
    st.sampled_from([None, ".", ","]),
    st.booleans(),
)
def test_a_cell_is_read_the_same_whatever_its_neighbours(texts, kind, decimal, trusts_point):
    def outcome(convert):
        cells = Cells(kind, decimal, trusts_point=trusts_point)
        try:
            return repr(convert(cells)), cells.conventions.get(POINT), cells.conventions.get(COMMA)
        except CellError:
            return None

    one_by_one = outcome(lambda cells: [cells.convert(text) for text in texts])
    assert outcome(lambda cells: [*cells.convert_all(texts[:1]), *cells.convert_all(texts[1:])]) == one_by_one


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime(2026, 1, 2, 3, 4, tzinfo=UTC), "2026-01-02T03:04:00+00:00"),
        (time(3, 4), "03:04:00"),
        (timedelta(0), "PT0S"),
        (timedelta(days=2), "P2D"),
        (-timedelta(days=1, minutes=10, seconds=10.5), "P-1DT-10M-10.5S"),
        (memoryview(b"\0\xff"), "AP8="),
        (Decimal("19.90"), 19.9),
        (Decimal("12345678901234567890123"), 12345678901234567890123),
        (Decimal("0.12345678901234567890"), Decimal("0.12345678901234567890")),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ({7: (date(2026, 1, 2), {2, 1})}, {"7": ["2026-01-02", [1, 2]]}),
    ],
)
def test_foreign_values_become_json(value, expected):
    assert repr(to_json(value)) == repr(expected)


@pytest.mark.parametrize(
    "value", [float("nan"), [Decimal("Infinity")], object(), "\ud800"], ids=["nan", "infinity", "object", "text"]
)
def test_foreign_values_without_json_are_refused(value):
    with pytest.raises(NotJSONError):
        to_json(value)


@pytest.mark.parametrize("zone", ["", "Z", "+00:00", "+05:30", "-00:00", "-03:00"])
@pytest.mark.parametrize("gap", ["T", " "])
def test_a_timestamp_is_spelled_the_same_once_its_column_is_known(gap, zone):
    cells, text = Cells("date"), f"2026-02-28{gap}23:59:01{zone}"
    assert cells._date(text) == cells._date(text) == Cells("date")._date(text)
    with pytest.raises(CellError):
        cells._date(text.replace("28", "30"))


def test_a_column_keeps_to_one_currency_through_all_pieces_and_files(tmp_path):
    columns = {"price": "number", "fee": "number"}
    rows = "price,fee\n" + "$1.50,€2\n" * 40
    assert records(tmp_path / "a.csv", rows, columns=columns) == [{"price": 1.5, "fee": 2}] * 40
    with cut_small(32, 64), pytest.raises(FileError, match=r'"\$1.50" and "£3", which are in different currencies'):
        records(tmp_path / "long.txt", rows + "£3,€2\n", columns=columns, format="csv")
    records(tmp_path / "b.csv", "price,fee\n£3,€2\n", columns=columns)
    with pytest.raises(FileError, match=r"'price' has .*a.csv and .*b.csv, which are in different currencies"):
        records(tmp_path / "*.csv", columns=columns)


@pytest.mark.parametrize("value", [None, "2026-01-31"])
def test_a_datetime_column_is_stored_as_times_even_if_it_has_none(tmp_path, value):
    write(tmp_path / "a.parquet", [{"at": value}], columns={"at": "datetime"})
    assert str(pq.read_schema(tmp_path / "a.parquet").field("at").type) == "timestamp[us]"
    assert records(tmp_path / "a.parquet", columns={"at": "datetime"}) == [{"at": value and f"{value}T00:00:00"}]


@pytest.mark.parametrize("amount", ["1.249,50\u00a0€", "R$ 12,50", "$ (3.00)"])
def test_a_first_row_with_an_amount_is_not_taken_for_the_header(tmp_path, amount):
    with pytest.raises(FileError, match="no header"):
        records(tmp_path / "a.csv", f"saw;{amount}\nnail;{amount}\n", delimiter=";")
