import json

import pytest
from typer.testing import CliRunner

from airflow_batch.cli.commands import application
from airflow_batch.errors import BatchError
from tests.support.running import RUN_ID, CommandLine, loop, python, run, stage


def charge(order):
    if order["n"] % 10 == 3:
        raise ValueError("card declined\x1b[2J")
    return f"receipt R{order['n']}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    body = [stage("paid", "filter", {"condition": "record.value.n != 5"}), python("charge", charge)]
    items = [{"id": f"SO-{n}", "n": n} for n in range(250)]
    run({"stages": loop(*body, key="id", max_failed_records=-1)}, folder, {"items": items})
    return folder


def show(folder, *options):
    where = [str(folder / "test.pipeline.json"), "--run-id", RUN_ID, "--work-dir", str(folder / "work")]
    return CliRunner().invoke(application(), ["show", *where, *options], catch_exceptions=False).stdout


def found(folder, *options):
    return [json.loads(line)["index"] for line in show(folder, "--json", *options).splitlines()]


def test_the_stages_and_their_errors(folder):
    first, each, group = show(folder).splitlines()
    assert first.endswith("has succeeded.")
    assert each == "each: succeeded, with 224 succeeded, 25 failed, 1 filtered"
    assert group.startswith("  25 x ValueError in 'charge', first at record 3 ")


def test_a_record_is_shown_with_what_became_of_it(folder):
    assert show(folder, "--find", "so-243").splitlines()[:3] == [
        "each, record 243: failed in charge",
        '  item:   {"id":"SO-243","n":243}',
        r"  error:  ValueError: card declined\x1b[2J",
    ]
    assert show(folder, "--find", "R249").splitlines()[-1] == '  result: "receipt R249"'


def test_a_key_is_the_whole_answer(folder):
    assert found(folder, "--find", "SO-24") == [24]
    assert found(folder, "--find", "SO-24", "--by", "text", "--limit", "3") == [24, 240, 241]
    assert show(folder, "--find", "SO-5").splitlines()[0] == "each, record 5: filtered by paid"
    assert show(folder, "--find", "SO-3").splitlines()[-1].startswith("  at:     test_show.py, line ")


def test_an_index_comes_before_the_text(folder):
    assert found(folder, "--find", "24", "--limit", "4") == [24, 124, 224, 240]
    assert found(folder, "--find", "24", "--by", "index") == [24]
    assert found(folder, "--find", "24", "--outcome", "failed") == [243]


def test_the_records_of_an_outcome(folder):
    assert found(folder, "--outcome", "filtered") == [5]
    succeeded = [n for n in range(250) if n % 10 != 3 and n != 5]
    assert found(folder, "--outcome", "succeeded", "--offset", "7", "--limit", "500") == succeeded[7:]


def test_what_is_not_there_is_named(folder):
    with pytest.raises(BatchError, match="No record was found"):
        show(folder, "--find", "nothing")
    with pytest.raises(BatchError, match="Did you mean 'each'"):
        show(folder, "--stage", "eachh")
    _, error = CommandLine(folder)("show", "test.pipeline.json", "--run-id", "other", "--work-dir", "work", status=2)
    assert "has no run 'other'" in error
