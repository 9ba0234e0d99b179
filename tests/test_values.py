"""Exact values and known columns, through whole pipelines."""

from decimal import Decimal

import pytest

from airflow_batch import values
from airflow_batch.errors import BatchError
from airflow_batch.expressions import growth
from airflow_batch.formats.foreign import interval
from airflow_batch.lists.writing import ListWriter
from airflow_batch.settings import MB
from airflow_batch.store import open_store
from airflow_batch.values import encode_lines
from tests.support.running import loop, python, report, run, stage, transform

LONG = "12345678901234567.89"
LINES = "".join(f'{{"id":{n},"amount":{LONG if n % 1500 == 7 else 0.1}}}\n' for n in range(4000))


def copied(folder, *stages, **config):
    """The lines that come out of a loop over `LINES`."""
    pipeline = {
        "stages": [
            stage("read", "read_file", {"path": "in.jsonl"}),
            *loop(*stages, items="{{stages.read.output}}", **config),
            stage("save", "write_file", {"data": "{{stages.each.output}}", "path": "out.jsonl"}),
        ],
        "result": "{{to_string(sum(stages.each.output[*].amount))}}",
    }
    assert Decimal(run(pipeline, folder, files={"in.jsonl": LINES})) == 3 * Decimal(LONG) + Decimal("399.7")
    return (folder / "out.jsonl").read_text()


def test_long_numbers_pass_a_loop_a_schema_and_a_sum(tmp_path):
    schema = {"properties": {"amount": {"type": "number", "multipleOf": 0.01}}}
    stages = stage("check", "schema_validate", {"schema": schema}), transform("same", "{id: id, amount: amount * 1}")
    assert copied(tmp_path, *stages) == LINES


def test_a_long_number_in_a_short_list_stays_a_number(tmp_path):
    pipeline = {
        "stages": [stage("read", "read_file", {"path": "in.jsonl"})],
        "result": "{{to_string(stages.read.output)}}",
    }
    assert run(pipeline, tmp_path, files={"in.jsonl": f"{LONG}\n"}) == f"[{LONG}]"


def passing_along(record):
    assert type(record["amount"]) is float
    return {**record}


async def passing_along_later(record):
    return passing_along(record)


@pytest.mark.parametrize(
    ("handler", "config"),
    [(passing_along, {}), (passing_along_later, {}), (passing_along, {"args": {"record": "{{record.value}}"}})],
)
def test_a_handler_gets_floats_and_what_it_passes_along_keeps_its_digits(handler, config, tmp_path):
    assert copied(tmp_path, python("call", handler, config)) == LINES


def test_a_handler_may_return_a_decimal_and_a_huge_integer_fails_its_record_alone(tmp_path):
    handler = python("call", lambda n: {"n": [10**5000 if n == 2 else Decimal(n) / 4]})
    result = run({"stages": loop(handler, max_failed_records=1)}, tmp_path, {"items": [1, 2, 3]})
    assert result == [{"n": [0.25]}, {"n": [0.75]}]
    assert "an integer of more than 4,000 digits (at n[0])" in report(tmp_path)["failures"][0]["message"]


@pytest.mark.parametrize("as_lines", [False, True])
@pytest.mark.parametrize("last", [0.5, Decimal(LONG), Decimal("1e-400")])
def test_a_stored_list_notes_whether_it_has_long_numbers(last, as_lines, tmp_path):
    writer, items = ListWriter(open_store(str(tmp_path), create=True), "here"), [0.25] * 20_000 + [last]
    if as_lines:
        writer.add_lines(encode_lines(items), len(items))
    else:
        writer.extend(items)
    written = writer.finish()
    assert (list(written), written.short_numbers) == (items, type(last) is float)


def test_a_variable_that_keeps_doubling_meets_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(growth, "MAX_BYTES", MB)
    double = stage("double", "variable_set", {"name": "v", "value": "{{[context.v, context.v]}}"})
    with pytest.raises(BatchError, match="limit of 1 MB"):
        run({"stages": loop(double, variables={"v": "x" * 10_000})}, tmp_path, {"items": [*range(40)]})


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ((1, 0, 0), "P1M"),
        ((14, -3, 4 * 3600 * 10**9), "P1Y2M-3DT4H"),
        ((0, 0, -5400 * 10**9), "PT-1H-30M"),
        ((-12, 0, -1), "P-1YT-0.000000001S"),
        ((0, 0, 0), "PT0S"),
    ],
)
def test_intervals(parts, text):
    assert interval(*parts) == text


@pytest.mark.parametrize("digits", ["0.12345678901234567891", "-0.000000001234567890123456789", "1E+3", "0E-10"])
def test_a_decimal_is_noticed_and_written_without_an_exponent(digits):
    text = 'NaN \\" 1E-9'
    plain = b'["NaN \\\\\\" 1E-9",1e-9,%s]' % f"{Decimal(digits):f}".encode()
    assert values.encode([text, 1e-9, Decimal(digits)]) == plain
    assert values.encode_block([[text, 1e-9, Decimal(digits)]]) == (plain + b"\n", False)
    assert values.encode_block([text, 1e-9, 10**30])[1]


@pytest.mark.parametrize("word", ["NaN", "-Infinity"])
def test_a_decimal_that_is_not_finite_is_refused(word):
    with pytest.raises(ValueError, match=word):
        values.encode({"a": Decimal(word)})
