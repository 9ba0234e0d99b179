import gzip
import json
from decimal import Decimal

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.settings import MB
from airflow_batch.values import MAX_NESTING
from tests.support.files import cut_small, read, record_limit, records

GOOD = [b"1", b'{"a": "x"}', b" [1, 2] ", b'"\xc3\xa9"', b"1e300", b'"1e999"', b"9" * 250, b'"' + b"[" * 210 + b'"']
BAD = [b"1 2", b"{}{}", b'{"a":', b"1}", b"NaN", b"[1e999]", b'"\\ud800"', b'"\xff"', b"[" * 201 + b"]" * 201]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    rows=st.lists(st.tuples(st.sampled_from([*GOOD, *BAD, b" "]), st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]))),
    bom=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    final_line_end=st.booleans(),
    block=st.sampled_from([1, 3, 16, 4096]),
    piece=st.sampled_from([2, 7, 50, 10_000]),
)
def test_cuts_change_neither_records_nor_line_numbers(tmp_path_factory, rows, bom, final_line_end, block, piece):
    content = bom + b"".join(line + end for line, end in rows)
    with cut_small(block, max(piece, len(content) // 20)):
        path = tmp_path_factory.getbasetemp() / "cuts.jsonl"
        found, failures = read(path, content if final_line_end else content.rstrip(b"\r\n"))
    filled = [(number, line) for number, (line, _) in enumerate(rows, 1) if line.strip()]
    assert found == [json.loads(line) for _, line in filled if line in GOOD]
    expected = [(index, number) for index, (number, line) in enumerate(filled) if line in BAD]
    assert [(failure["index"], failure["line"]) for failure in failures] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": NaN}', "NaN"),
        (b'{"a": -Infinity}', "Infinity"),
        (b"1E+999", "too large"),
        (b"9" * 5000 + b".5", "too large"),
        (b"1e-99999", "too long"),
        (b"9" * 5000, "too large"),
        (b'{"a": "\\ud800"}', "surrogate"),
        (b'"\\udc00"', "surrogate"),
        (b'"caf\xe9"', "encoding"),
        (b"1 2", "trailing characters"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_what_json_cannot_hold_is_a_failure(tmp_path, line, cause):
    found, [failure] = read(tmp_path / "a.jsonl", b"1\n" + line + b"\n3\n")
    assert (found, failure["line"]) == ([1, 3], 2)
    assert cause in failure["message"]


def test_a_value_may_not_span_lines(tmp_path):
    found, failures = read(tmp_path / "a.jsonl", '{"a":\n1} 2\n')
    assert (found, [failure["item"] for failure in failures]) == ([], ['{"a":', "1} 2"])


def test_nesting_up_to_the_limit_is_read(tmp_path):
    line = "[" * MAX_NESTING + "]" * (MAX_NESTING - 1) + ",[]]"
    assert records(tmp_path / "a.jsonl", line) == [json.loads(line)]


def test_a_whole_array_is_not_taken_for_one_record(tmp_path):
    with pytest.raises(FileError, match="format: json"):
        read(tmp_path / "a.jsonl", json.dumps([{"a": 1}], indent=2))
    with pytest.raises(FileError, match="format: json"):
        read(tmp_path / "a.jsonl", '[{"a": 1}, {"a": 2}]\n')
    assert records(tmp_path / "a.jsonl", format="jsonl") == [[{"a": 1}, {"a": 2}]]


def test_another_encoding_is_named_and_can_be_given(tmp_path):
    _, failures = read(tmp_path / "a.jsonl", '"é"\n'.encode("utf-16"))
    assert "encoding" in failures[0]["message"]
    assert records(tmp_path / "a.jsonl", encoding="utf-16") == ["é"]


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
class TestCompressed:
    def test_joined_files_are_read_to_the_end(self, tmp_path, suffix, compress):
        assert records(tmp_path / f"a.jsonl.{suffix}", compress(b"1\n2") + compress(b"3\n4\n")) == [1, 23, 4]

    def test_a_cut_anywhere_is_an_error(self, tmp_path, suffix, compress):
        whole = compress(b"1\n2\n3\n" * 20)
        for size in range(len(whole)):
            with pytest.raises(FileError, match=r"cut off|damaged"):
                read(tmp_path / f"a.jsonl.{suffix}", whole[:size])

    def test_a_bomb_is_refused(self, tmp_path, suffix, compress):
        with record_limit(1), pytest.raises(LimitError, match=r"line 2: .* max_record_mb"):
            read(tmp_path / f"a.jsonl.{suffix}", compress(b"1\n") + compress(b"7" * MB) * 5000)


def test_a_record_as_large_as_the_limit_is_read(tmp_path):
    with record_limit(1):
        assert records(tmp_path / "a.jsonl", f'"{"x" * (MB - 2)}"\r\n1\n') == ["x" * (MB - 2), 1]


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "{}\n"), ("a.json", "[\n  {}\n]")])
@pytest.mark.parametrize("number", ["12345678901234567.89", "9" * 400 + ".5"], ids=["long", "beyond floats"])
def test_a_long_decimal_keeps_its_digits(tmp_path, name, layout, number):
    assert read(tmp_path / name, layout.format(f'{{"n": {number}}}')) == ([{"n": Decimal(number)}], [])
