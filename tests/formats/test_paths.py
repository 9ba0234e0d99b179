import pyarrow.dataset as ds
import pytest

from airflow_batch.formats.paths import NULL_FOLDER, Name, PathError, join_path, join_pattern
from tests.support.files import records, write


def pieces(template, *values):
    texts = template.split("{}")
    joined = [(texts[0], False)]
    for value, text in zip(values, texts[1:], strict=True):
        joined += [(value, True), (text, False)]
    return [piece for piece in joined if piece != ("", False)]


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("out/{}.json", ["2026/01/a"]),
        ("../out/{}-{}.json", [7, "a..b"]),
        ("{}/{}.csv", ["/srv/../data", ".."]),
        ("{}", ["../anywhere"]),
        ("out/{}/../shared.csv", ["a"]),
    ],
)
def test_values_that_stay_in_their_folder_go_in(template, values):
    assert join_path(pieces(template, *values)) == template.format(*values)


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("out/{}.json", ["../escaped"]),
        ("out/{}/a.json", [".."]),
        ("out/{}", ["/../a"]),
        ("out/day-{}", ["/../../a"]),
        ("out/{}./a", ["."]),
        ("out/{}{}/a", [".", "."]),
        ("s3://bucket/in/{}", ["a/../../b"]),
        ("{}/etc", [""]),
        ("out/{}.json", [None]),
        ("out/{}.json", [["a"]]),
    ],
)
def test_others_are_refused(template, values):
    with pytest.raises(PathError):
        join_path(pieces(template, *values))


def test_a_value_is_a_glob_only_if_it_is_the_whole_path():
    assert join_pattern(pieces("in/{}/*.csv", "*")) == "in/[*]/*.csv"
    assert join_pattern(pieces("{}", "in/*.csv")) == "in/*.csv"


def test_a_folder_gives_back_the_value_that_it_was_named_for(tmp_path):
    values = [
        "50%25",
        "50%",
        "a/b",
        "..",
        "",
        " a ",
        "10:30",
        "a=b",
        "[*]?",
        "a\\b",
        "Zoë\n",
        "null",
        None,
        NULL_FOLDER,
    ]
    for n, value in enumerate(values):
        write(tmp_path / join_path(pieces("shelf={}/a.parquet", Name(value))), [{"n": n}])
    expected = [{"n": n, "shelf": value} for n, value in enumerate(values)]
    assert sorted(records(tmp_path / "*" / "a.parquet"), key=lambda row: row["n"]) == expected
    # Arrow decodes the escapes before it looks for null, so it alone misreads the last value.
    assert ds.dataset(tmp_path, partitioning="hive").sort_by("n").to_table().to_pylist()[:-1] == expected[:-1]


@pytest.mark.parametrize(
    ("template", "value"), [("out/{}/a.csv", "a/b"), ("out/a={}.csv", "a/b"), ("a=1/{}/b", None), ("a=x{}/b", None)]
)
def test_a_value_is_escaped_only_where_reading_would_undo_it(template, value):
    with pytest.raises(PathError):
        join_path(pieces(template, Name(value)))
