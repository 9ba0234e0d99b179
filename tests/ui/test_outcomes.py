"""What the tab says of single records, and of all that is neither a success nor a plain failure."""

import inspect
import time

import pytest

from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.engine.state.progress import CallProgress
from tests.support.running import loop, python, stage, stored_run
from tests.ui import scenes


def records(tab, outcome, stage_id="each"):
    return tab.get(f"stages/{stage_id}/records", outcome=outcome)["records"]


@pytest.mark.parametrize(
    ("key", "text", "indices"),
    [
        ("name", "b'; --", [1]),
        ("name", "7", [2]),
        ("n", "20", [1]),
        ("[name, n]", '["a", 10]', [0]),
        ("n", "[" * 999, []),
    ],
    ids=["text", "digits", "number", "parts", "none"],
)
def test_a_key_is_looked_up(tab, key, text, indices):
    items = [{"name": "a", "n": 10}, {"name": "b'; --", "n": 20}, {"name": "7", "n": 30}]
    tab.run(loop(stage("same", "json_transform"), key=key), {"items": items})
    assert [record["index"] for record in tab.get("lookup", text=text)["by_key"]] == indices


def test_each_record_names_the_stage_that_decided_it_after_a_retry_too(tab):
    filters = [stage(f"not-{n}", "filter", {"condition": f"record.value.id != {n}"}) for n in (1, 2)]
    items = [{"id": 0}, {"id": 1}, {"id": 2}, {"id": 3, "bad": True}]
    tab.run(loop(*filters, python("send", scenes.send), max_failed_records=-1), {"items": items})
    for _ in range(2):
        found = tab.get("search", text="id")["records"]
        assert [record["stage"] for record in found] == ["send", "not-1", "not-2", "send"]
        assert found[3]["location"] == f"scenes.py, line {inspect.getsourcelines(scenes.send)[1] + 2}"
        tab.run_again()


def test_skipped_and_removed_records(tab):
    scenes.second_snapshot(tab)
    each = tab.stages()["each"]
    assert (each["counts"], each["removed"]) == ({"succeeded": 2, "failed": 1, "filtered": 0, "skipped": 3}, 1)
    assert [record["index"] for record in records(tab, "skipped")] == [0, 1, 2]
    (removal,) = records(tab, "removed")
    assert (removal["item"], removal["outcome"], removal["is_removal"]) == ('{"id":"K4"}', "succeeded", True)
    assert tab.get("lookup", text="K4")["by_key"] == [removal]


def test_results_stay_with_their_records_among_cached_ones(tab):
    stages = loop(python("send", scenes.send), key="id", remember={"results": True})
    tab.run(stages, {"items": [{"id": "b"}]}, run_id="yesterday")
    tab.run(stages, {"items": [{"id": name} for name in "abc"]})
    found = [(record["outcome"], record["result"]) for record in tab.get("search", text="sent-")["records"]]
    assert found == [("succeeded", "sent-a"), ("skipped", "sent-b"), ("succeeded", "sent-c")]


def test_nested_failures_and_the_watermark(tab):
    scenes.nested_failures(tab)
    status = tab.get("status")
    (group,) = status["stages"][0]["status"]["nested_errors"]
    assert (group["stage"], group["count"], status["redrive"]["stages"]) == ("ship", 2, ["each"])
    assert status["watermark"] == "The watermark stays where it is, at 0, as records have failed."
    page = tab.get("stages/each/failures", nested=True, stage="ship", shape=group["shape"])["records"]
    assert [(record["index"], record["loop"], record["inner"]) for record in page] == [
        (1, "lines", [n]) for n in (1, 2)
    ]
    (found,) = tab.get("search", text="postcode")["records"]
    assert (found["index"], found["outcome"], found["nested_failures"]) == (1, "succeeded", 2)
    assert len(tab.http.get("stages/each/failures.csv?nested=true").text.splitlines()) == 3


def test_dropped_failures_are_counted(tab):
    stages = [stage("rows", "read_file", {"path": "rows.jsonl"})]
    stages += loop(python("send", scenes.send), items="{{stages.rows.output}}", key="id", max_failed_records=-1)
    tab.run(stages, files={"rows.jsonl": '{"id": 1}\n{"id": 2, "bad": true}\n'})
    tab.run_again({"rows.jsonl": '{"id": 1}\n'})
    reason, note = tab.stages()["each"]["notes"]
    assert ("its records have changed" in reason, "drops 1 record that" in note) == (True, True)


def test_a_load_shows_its_refused_rows_and_its_progress(tab, tmp_path, limits):
    scenes.refused_rows(tab)
    load = tab.stages()["load"]
    assert (load["counts"]["succeeded"], load["is_ranged"], [group["index"] for group in load["errors"]]) == (
        5,
        False,
        [3],
    )
    assert records(tab, "failed", "load") == tab.get("search", text="-777")["records"] != []
    assert tab.redrive().json() == {"stages": ["load"]}

    limits(progress_seconds=-1)
    run = stored_run(tmp_path)
    CallProgress(run.store, Attempt.begin(run.store, run.stage_folder("load"), "load").folder).publish(3, 6)
    tab.set("running", {"load": "running"})
    load = tab.stages()["load"]
    assert (load["state"], load["fraction"], load["seconds_left"] is None) == ("running", 0.5, False)


def test_a_pause_for_an_outage(tab, limits):
    limits(progress_seconds=0.02)
    with scenes.outage(tab):
        for _ in range(3000):
            if (each := tab.stages()["each"])["pause"]:
                break
            time.sleep(0.02)
    assert "connection refused" in each["pause"]
    assert (each["counts"]["failed"], each["seconds_left"]) == (0, None)


def test_a_secret_input_is_on_no_route(tab):
    schema = {"properties": {"token": {"type": "string", "writeOnly": True}, "items": {"type": "array"}}}

    def refuse(token):
        raise ValueError(f"{token} was refused")

    body = python("call", refuse, {"args": {"token": "{{input.token}}"}})
    tab.conf = {"token": "hunter2-hunter2", "items": [1]}
    tab.run(loop(body, max_failed_records=-1), tab.conf, schema=schema)
    paths = ["status", "search?text=refused", "lookup?text=0", "stages/each/failures", "stages/each/failures.csv"]
    answers = [tab.http.get(path).text for path in paths]
    assert [("was refused" in answer, "hunter2" in answer) for answer in answers] == [(True, False)] * len(paths)
