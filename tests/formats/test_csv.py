import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.settings import MB
from tests.support.files import context, cut_small, read, record_limit, records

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
