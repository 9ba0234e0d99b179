"""The commands that look across runs."""

import json

import pytest

from airflow_batch.cli.commands import application
from airflow_batch.errors import BatchError
from tests.support.running import loop, run, stage, transform

EXPORT = stage("export", "write_file", {"data": "{{input.items}}", "path": "{{run.output_dir}}/all.json"})
PIPELINE = {"stages": [*loop(transform("send", "1 / price"), key="id", remember=True, max_failed_records=1), EXPORT]}


@pytest.fixture
def command(tmp_path, capsys):
    run(PIPELINE, tmp_path, {"items": [{"id": "A", "price": 1}, {"id": "ann@example.org", "price": 0}]}, run_id="mon")
    run(PIPELINE, tmp_path, {"items": [{"id": "A", "price": 1}]}, run_id="tue")

    def command(*arguments):
        arguments = [str(tmp_path / "test.pipeline.json") if each == "FILE" else each for each in arguments]
        application(arguments[0])([*arguments, "--work-dir", str(tmp_path / "work")], standalone_mode=False)
        return capsys.readouterr().out

    return command


def test_runs_and_history(command):
    assert [line.split()[1::2] for line in command("runs").splitlines()[1:]] == [
        ["tue", "succeeded", "0"],
        ["mon", "succeeded", "1"],
    ]
    [failed] = json.loads(command("runs", "FILE", "--failed", "--json"))
    assert (failed["pipeline"], failed["run_id"], failed["failed"], failed["stages"]["each"]["added"]) == (
        "test",
        "mon",
        1,
        2,
    )
    assert command("history", "FILE", "--key", "A").startswith("each: last sent by run 'mon'")
    history = json.loads(command("history", "FILE", "--key", "A", "--json"))
    assert [(each["run_id"], each["record"]["outcome"]) for each in history["runs"]] == [
        ("tue", "skipped"),
        ("mon", "succeeded"),
    ]
    assert "It was last sent by run 'mon'" in command("show", "FILE", "--run-id", "tue", "--find", "A")
    with pytest.raises(BatchError, match="has that key"):
        command("history", "FILE", "--key", "B")


def test_erase_lists_first_and_clean_takes_outputs(command, tmp_path):
    listed = command("erase", "ann@example.org")
    assert ("run     test  mon" in listed, listed.count("all.json"), "Would erase 1 run" in listed) == (True, 1, True)
    assert len(json.loads(command("runs", "--json"))) == 2
    command("erase", "ann@example.org", "--yes")
    assert [each["run_id"] for each in json.loads(command("runs", "--json"))] == ["tue"]
    assert command("erase", "ann@example.org").count("all.json") == 1

    command("clean", "--older-than", "0s", "--outputs")
    assert [path.parent.name[:3] for path in tmp_path.rglob("all.json")] == ["mon"]
    assert command("runs") == "No run is stored.\n"
