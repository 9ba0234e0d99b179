import zipfile
from datetime import date, datetime
from decimal import Decimal

import pytest
import xlsxwriter

from airflow_batch.errors import LimitError
from airflow_batch.formats import xlsx
from airflow_batch.formats.files import FileError
from airflow_batch.formats.records import UnwritableError
from tests.support.files import read, records, write


def save(path, **sheets):
    """Each sheet is its rows, by the cell at which they start."""
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for start, row in rows.items():
                sheet.write_row(start, row)
    return path


def test_cells_keep_their_types(tmp_path):
    row = ["007", 3, 1.5, True, date(2026, 1, 2), datetime(2026, 1, 2, 3, 4), None]
    expected = ["007", 3, 1.5, True, "2026-01-02", "2026-01-02T03:04:00", None]
    path = save(tmp_path / "a.xlsx", Empty={}, Data={"A1": "abcdefg", "A2": row})
    assert records(path) == [dict(zip("abcdefg", expected, strict=True))]


def test_declared_columns_find_the_sheet_and_the_header(tmp_path):
    data = {"B2": ["Stock"], "B4": [" ID", "Value"], "B5": [7, "49,5"], "B7": [8, "many"]}
    path = save(tmp_path / "a.xlsx", Notes={"A1": ["Read me"]}, Data=data)
    found, [failure] = read(path, columns={"id": "string", "value": "number"})
    assert found == [{"id": "7", "value": 49.5}]
    assert (failure["line"], failure["item"]) == (7, "8\tmany")


def test_a_sheet_can_be_named(tmp_path):
    path = save(tmp_path / "a.xlsx", One={"A1": "a", "A2": [1]}, Two={"A1": "a", "A2": [2]})
    assert records(path, sheet="two") == [{"a": 2}]
    with pytest.raises(FileError, match="Did you mean 'Two'"):
        read(path, sheet="Twoo")


def test_a_spreadsheet_error_is_a_failure(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "ratio")
        sheet.write_formula("A2", "=1/0", None, "#DIV/0!")
    assert "#DIV/0!" in read(tmp_path / "a.xlsx")[1][0]["message"]


def test_a_cut_off_workbook_is_an_error(tmp_path):
    path = save(tmp_path / "a.xlsx", Data={"A1": "a"})
    with pytest.raises(FileError, match="cut off"):
        read(path, path.read_bytes()[:-30])


def test_a_sparse_sheet_is_refused_before_it_is_loaded(tmp_path):
    with pytest.raises(LimitError, match="1,048,576 rows and 16,384 columns"):
        read(save(tmp_path / "a.xlsx", Data={"A1": "a", "XFD1048576": "b"}))


@pytest.mark.parametrize("stray", ["XFD1048576", "AB999999", "xfd1048576", "A99999999"])
def test_a_stray_cell_is_found_whatever_size_the_sheet_states(tmp_path, stray):
    with zipfile.ZipFile(save(tmp_path / "a.xlsx", Data={"A1": "ab", "A2": "cd"})) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as book:
        for name, content in parts.items():
            book.writestr(name, content.replace(b'<c r="B2"', b'<c r="%b"' % stray.encode()))
    with pytest.raises(LimitError, match="stray cells"):
        read(tmp_path / "b.xlsx")


def test_a_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_UNPACKED", 100_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 200_000)
    with pytest.raises(LimitError, match="unpacks"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize("text", ["=1+1", "{=A1}", "https://example.com", "<r><t>x</t></r>", " x ", "_x000D_", "a\1b"])
def test_text_stays_text(tmp_path, text):
    write(tmp_path / "a.xlsx", [{"a": text}])
    assert records(tmp_path / "a.xlsx") == [{"a": text}]


def test_what_a_sheet_would_change_is_written_as_text(tmp_path):
    record = {"id": 2**60 + 1, "day": "2026-01-02", "at": "2026-01-02T03:00:00+02:00"}
    write(tmp_path / "a.xlsx", [record], columns={"id": "integer", "day": "date", "at": "date"})
    assert records(tmp_path / "a.xlsx") == [record | {"id": str(2**60 + 1)}]


def test_text_that_a_cell_would_cut_short_is_refused(tmp_path):
    with pytest.raises(UnwritableError, match="32,767"):
        write(tmp_path / "a.xlsx", [{"a": "x" * 40_000}])


def test_a_formula_without_a_result_is_a_failure(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("B1", ["n", 1])
        for place, result in {"B3": "", "B4": 0, "B5": 2, "B6": ""}.items():
            sheet.write_formula(place, "=B2*2", None, result)
    found, failures = read(tmp_path / "a.xlsx")
    assert (found, [failure["line"] for failure in failures]) == ([{"n": 1}, {"n": 0}, {"n": 2}], [3, 6])
    assert "never calculated" in failures[0]["message"]


def test_the_zeros_that_stand_in_for_results_are_no_results(tmp_path):
    found, [failure] = read(save(tmp_path / "a.xlsx", Data={"A1": "n", "A2": [1], "A3": ["=A2*2"]}))
    assert (found, failure["line"]) == ([{"n": 1}], 3)


def test_a_declared_string_keeps_the_zeros_that_its_format_shows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("B1", ["zip", "long", "n"])
        for place, form in {"B2": "00000", "C2": r"00000\-0000", "D2": "00000"}.items():
            sheet.write(place, 2139, book.add_format({"num_format": form}))
    found = records(tmp_path / "a.xlsx", columns={"zip": "string", "long": "string"})
    assert found == [{"zip": "02139", "long": "00000-2139", "n": 2139}]


def test_cells_merged_down_a_column_belong_to_each_row(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("B2", ["land", "city"])
        sheet.merge_range("B3:B5", "DE")
        sheet.write_column("C3", ["Bonn", "Köln", None, "Bern"])
    expected = [("DE", "Bonn"), ("DE", "Köln"), (None, "Bern")]
    assert [tuple(record.values()) for record in records(tmp_path / "a.xlsx")] == expected


def test_a_sheet_without_a_header(tmp_path):
    path = save(tmp_path / "a.xlsx", Data={"A2": ["Ann", 1.5], "A3": ["NA", 2.5]})
    with pytest.raises(FileError, match="set header to false"):
        read(path)
    found = records(path, header=False, null_values=["NA"], columns={"a": "string", "b": "number", "c": "date"})
    assert found == [{"a": "Ann", "b": 1.5, "c": None}, {"a": None, "b": 2.5, "c": None}]


def test_an_empty_workbook_is_called_empty(tmp_path):
    path = save(tmp_path / "a.xlsx", Data={})
    assert records(path) == []
    with pytest.raises(FileError, match="every visible sheet is empty"):
        read(path, columns={"a": "string"})
    with pytest.raises(FileError, match="0 bytes"):
        read(path, b"")


def test_numbers_keep_their_digits(tmp_path):
    data = [{"n": 0.1 + 0.2}, {"n": Decimal("12345678901234567.89")}, {"n": 1e-20}]
    write(tmp_path / "a.xlsx", data)
    assert records(tmp_path / "a.xlsx", columns={"n": "number"}) == data
