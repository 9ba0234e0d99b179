import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.columns import Column
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.settings import MB
from tests.support.files import context, cut_small, read, read_table, record_limit, records

SPECTRUM = Path(__file__).parents[3] / "shared/public/csv-spectrum"
COLUMNS = {"id": "string", "name": "string", "value": "number"}
CLEAN = [{"id": "007", "name": "Café, A", "value": 49.5}, {"id": "8", "name": None, "value": 1200}]
CUTS = {"block": st.sampled_from([1, 4, 16, 4096]), "piece": st.sampled_from([3, 10, 40])}


@pytest.mark.parametrize("path", sorted(SPECTRUM.glob("*.csv")), ids=lambda path: path.stem)
def test_csv_spectrum(path):
    assert records(path) == json.loads(path.with_suffix(".json").read_bytes())


@pytest.mark.parametrize(
    "content",
    [
        'id,name,value\n007,"Café, A",49.5\n8,,1200',
        "\ufeffStock report;;\r\n;;\r\n ID ;Name;VALUE\r\n007;Café, A;49,5\r\n\r\n8;;1 200\r\n;;\r\n",
        "Exported\t2026\rid\tname\tvalue\r007\tCafé, A\t4.95e1\r  \r8\t\t1200\r",
        'id, name, value\n007, "Café, A", 49.5\n8, , 1200\n',
        'sep=|\n"value"|"id"|"name"|\n49.5|007| Café, A |\n"1,200.0"|8||\n',
        'id,name,value\n007,"Café, A",49.5,\n8,,1200,\n',
        'id,name,value,\n007,"Café, A",49.5\n8,,1200\n',
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert records(tmp_path / "a.csv", content, columns=COLUMNS) == CLEAN


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("a,b\n", []),
        ("a,b\n007, x \n", [{"a": "007", "b": " x "}]),
        ("a;b\n1,5;2\n", [{"a": "1,5", "b": "2"}]),
        ("price, net;b\n1;2\n", [{"price, net": "1", "b": "2"}]),
        (",a\n0,x\n", [{"column_1": "0", "a": "x"}]),
        ('size,"a""b"\n5" pipe,x\n', [{"size": '5" pipe', 'a"b': "x"}]),
        ("note\nx;y\n\nz\n", [{"note": "x;y"}, {"note": "z"}]),
    ],
)
def test_undeclared_cells_are_text(tmp_path, content, expected):
    assert records(tmp_path / "a.csv", content) == expected


@pytest.mark.parametrize(
    ("content", "config", "message"),
    [
        ("id,name,valeu\n1,2,3\n", {"columns": COLUMNS}, "lacks the declared column 'value'.*'valeu'"),
        ("", {"columns": COLUMNS}, "is empty"),
        ("a,b,a\n1,2,3\n", {}, "repeats the column 'a'"),
        ("Id,ID\n1,2\n", {"columns": {"id": "string"}}, "repeats the column 'id'"),
        ("Report\n\na;b\n1;2\n", {}, "title"),
        ("Report;\na;b\n1;2\n", {}, "title"),
        ("a;b,c\n1;2,3\n", {}, "Give delimiter"),
        ('a,b\n1,2\n3,"open\n4,5\n', {}, "line 3: .*never closed"),
        ('a,"b\n1,2\n', {}, "never closed"),
        ("a,b\n1,2\n3,é\n".encode("cp1252"), {}, "line 3 .*encoding"),
        ("a,b\n".encode("utf-16"), {}, "encoding"),
        ("a,b\n".encode("utf-16-le"), {}, "encoding"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, config, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path / "a.csv", content, **config)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,x,2,3", "4 cells"),
        ("1,x", "2 cells"),
        ('1,"x"y,2', "closing quote"),
        ("1,x,n/a", "'value': \"n/a\" is not a number"),
        ("id,name,value", "repeats the header"),
        ("Total,,3", "totals"),
    ],
)
def test_a_bad_row_is_a_failure_with_its_text_and_line(tmp_path, row, cause):
    found, [failure] = read(tmp_path / "a.csv", f'id,name,value\n1,"a\nb",1\n\n{row}\nTotal,c,2\n', columns=COLUMNS)
    assert [record["value"] for record in found] == [1, 2]
    assert (failure["index"], failure["line"], failure["item"]) == (1, 5, row)
    assert cause in failure["message"]


def test_an_open_quote_is_refused_at_the_record_limit(tmp_path):
    with record_limit(1), pytest.raises(LimitError, match=r"line 2: .*quote"):
        read(tmp_path / "a.csv", 'a,b\n1,"open\n' + "2,3\n" * MB)


def test_a_row_of_very_many_cells(tmp_path):
    wide = "x," * MB + "\n"
    found, [failure] = read(tmp_path / "a.csv", f"a,b\n{wide}1,2\n")
    assert found == [{"a": "1", "b": "2"}]
    assert "more than 16,384 cells" in failure["message"]
    with pytest.raises(LimitError, match="16,384 columns"):
        read(tmp_path / "a.csv", wide)


def test_a_long_cell_is_read(tmp_path):
    assert records(tmp_path / "a.csv", 'a,b\n1,"' + "x\n" * 200_000 + '"\n') == [{"a": "1", "b": "x\n" * 200_000}]


def test_encoding_and_delimiter_can_be_given(tmp_path):
    content = "a§b\né§€\n".encode("cp1252")
    assert records(tmp_path / "a.csv", content, encoding="cp1252", delimiter="§") == [{"a": "é", "b": "€"}]


@pytest.mark.parametrize("row", ["1,x\n", '1,"x\n2,y"\n'])
def test_a_large_file_is_cut_into_pieces(tmp_path, row):
    (tmp_path / "a.csv").write_text("a,b\n" + row * 1000)
    with cut_small(50, 200):
        assert len(ReadFile(path="a.csv").survey(context(tmp_path))) >= 15


@settings(derandomize=True, max_examples=120, deadline=None)
@given(rows=st.lists(st.tuples(st.just("k"), st.text('x,"\n\r é', max_size=8)), max_size=20), **CUTS)
def test_what_the_csv_module_wrote_is_read_back(tmp_path_factory, rows, block, piece):
    csv.writer(content := io.StringIO("\ufeff")).writerows([("a", "b"), *rows])
    with cut_small(block, piece):
        found = records(tmp_path_factory.getbasetemp() / "written.csv", content.getvalue())
    assert found == [{"a": a, "b": b} for a, b in rows]


@settings(derandomize=True, max_examples=250, deadline=None)
@given(
    header=st.sampled_from(["a,b\n", '\ufeff"a",b\r\n', "Title\na, b\n"]),
    body=st.lists(st.sampled_from([*'1x,,""\n\n\r é', "\r\n", ',"', '"\n', "x,1\n" * 3]), min_size=10, max_size=60),
    **CUTS,
)
def test_cuts_change_nothing_even_in_a_broken_file(tmp_path_factory, header, body, block, piece):
    def outcome():
        try:
            return read(path, columns={"a": "string", "b": "integer"}, delimiter=",")
        except FileError as error:
            return str(error)

    path = tmp_path_factory.getbasetemp() / "broken.csv"
    path.write_bytes((header + "".join(body)).encode())
    whole = outcome()
    with cut_small(block, piece):
        assert outcome() == whole


@pytest.mark.parametrize("piece", [10, 1_000_000])
@pytest.mark.parametrize(
    ("kind", "first", "last", "message"),
    [
        ("number", "12,50", "1.250", r'point of "1\.250" .* has "12,50"\. Give decimal'),
        ("number", "1.250", "1.250,75", "Give decimal"),
        ("number", "12.50", "12,50", r'both "12\.50" and "12,50".*Give decimal'),
        ("integer", "1.234.567", "1,234,567", "Give decimal"),
        ("date", "1/31/2026", "31/1/2026", 'both "31/1/2026" and "1/31/2026".*Give date_format'),
    ],
)
def test_a_column_with_two_conventions_is_refused_however_it_is_cut(tmp_path, piece, kind, first, last, message):
    content = f"id\tv\nA\t{first}\n" + "B\t\n" * 30 + f"C\t{last}\n"
    with cut_small(8, piece), pytest.raises(FileError, match=message):
        read(tmp_path / "a.tsv", content, columns={"v": kind})


def test_files_may_differ_in_their_conventions_unless_that_leaves_a_number_in_doubt(tmp_path):
    (tmp_path / "a.tsv").write_text("v\n12,50\n")
    (tmp_path / "b.tsv").write_text("v\n1.250\n0.125\n")
    assert records(tmp_path / "*.tsv", columns={"v": "number"}) == [{"v": 12.5}, {"v": 1.25}, {"v": 0.125}]
    (tmp_path / "c.tsv").write_text("v\n1.250\n")
    with pytest.raises(FileError, match=r"c\.tsv: the point .* of .*a\.tsv"):
        read(tmp_path / "*.tsv", columns={"v": "number"})


@pytest.mark.parametrize("piece", [10, 1_000_000])
def test_a_date_column_has_the_type_of_what_it_held(tmp_path, piece):
    content = "a,b,c,d\n" + "x,,,\n" * 20 + "x,2026-01-02,2026-01-02,\n" * 9 + "x,,2026-01-02 10:00,2026-01-02T10:00Z\n"
    with cut_small(8, piece):
        columns = read_table(tmp_path / "a.csv", content, columns=dict.fromkeys("bcd", "date"))[2]
    assert columns == {"a": Column("string"), "b": Column("date"), "c": Column("timestamp"), "d": Column("timestamptz")}


@pytest.mark.parametrize("first", ["Bakery,-12.50", "1,Ann", "17,30", "1,2", "2026-03-14,Ann", 'Ann,"$1,200"'])
def test_a_first_row_that_holds_values_is_a_header_only_if_the_stage_says_so(tmp_path, first):
    with pytest.raises(FileError, match="set header to false"):
        read(tmp_path / "a.csv", f"{first}\n2026-03-15,5\n")
    assert len(records(tmp_path / "a.csv", header=True)) == 1
    assert len(records(tmp_path / "a.csv", header=False, columns={"a": "string", "b": "string"})) == 2


@pytest.mark.parametrize("header", ["land,2025,2026", "0,1,2", "land,1,2", "land,2026-01-01,2026-01-02"])
def test_years_and_numbered_columns_are_names(tmp_path, header):
    assert list(records(tmp_path / "a.csv", f"{header}\nDE,4,5\n")[0]) == header.split(",")


def test_a_file_without_a_header_is_held_to_its_columns(tmp_path):
    with cut_small(8, 10):
        content, columns = "\n" + "A;1,5\n" + "B;2\n" * 8 + "B;2;3\n", {"id": "string", "n": "number"}
        found, [failure] = read(tmp_path / "a.csv", content, header=False, columns=columns)
    assert found == [{"id": "A", "n": 1.5}] + [{"id": "B", "n": 2}] * 8
    assert (failure["line"], failure["message"]) == (11, "The row has 3 cells, but columns names 2.")


def test_a_final_separator_on_only_some_rows_is_no_excuse(tmp_path):
    found, [failure] = read(tmp_path / "a.csv", "id,name,note\n1,Ann,\n2,Smith, John,\n")
    assert (len(found), failure["line"]) == (1, 3)


def test_null_values_are_null_in_any_column(tmp_path):
    content, config = "a,b,c\n NA ,-,NA\nNAN,1,\n", {"columns": {"b": "number", "c": "string"}}
    expected = [{"a": None, "b": None, "c": None}, {"a": "NAN", "b": 1, "c": None}]
    assert records(tmp_path / "a.csv", content, null_values=["NA", "-"], **config) == expected


@pytest.mark.parametrize("piece", [10, 1_000_000])
@pytest.mark.parametrize(
    ("rows", "names"),
    [
        ('1\t"Open\t5\n2\tdesk\t6\n', ['"Open', "desk"]),
        ('1\t"Big" desk\t5\n2\t"lamp"\t6\n', ['"Big" desk', '"lamp"']),
        ('1\t"Open\t5\n2\tdesk\t6"\n', ['"Open', "desk"]),
        ('1\t"two\nlines"\t5\n2\t"a\tb"\t6\n', ["two\nlines", "a\tb"]),
        ('1\t"27"" screen"\t5\n2\t5" pipe\t6\n', ['27" screen', '5" pipe']),
    ],
)
def test_the_quotes_of_a_tsv_file_are_read_in_the_way_that_is_well_formed(tmp_path, piece, rows, names):
    with cut_small(8, piece):
        found = records(tmp_path / "a.tsv", "id\tname\tn\n" + "0\tx\t0\n" * 1100 + rows)
    assert [record["name"] for record in found[1100:]] == names


def test_a_tsv_file_that_reads_both_ways_needs_quoting(tmp_path):
    with pytest.raises(FileError, match=r"line 2: .*Set quoting"):
        read(tmp_path / "a.tsv", 'id\tname\tn\n1\t"Open\t5\n2\t27"\t7\n')
    assert [len(records(tmp_path / "a.tsv", quoting=quoting)) for quoting in (True, False)] == [1, 2]


def test_totals_are_noticed_without_declared_columns(tmp_path):
    found, [failure] = read(tmp_path / "a.csv", "firm,city,n\nTotal,Paris,1.5\nTotal,,\nTotal,,1.50\n")
    assert (len(found), failure["line"]) == (2, 4)
