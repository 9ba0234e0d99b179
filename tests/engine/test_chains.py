"""What a run knows of its events and its day, what it publishes, and its approvals. `tests/live` has Airflow's part."""

import json
import logging
import random
import re
import string

import pytest
from markdown_it import MarkdownIt

from airflow_batch.cli.times import schedule_at
from airflow_batch.components.builtin.approval import join_markdown
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.stages.approval import ApprovalRunner
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, rebuild_pipeline
from airflow_batch.store import open_store
from tests.support.running import lay_out, loop, plain, redrive, run, stage, stored_run, transform

COPY = stage("copy", "json_transform")
REVIEW = stage("review", "approval", {"subject": "Go on?"})


def facts(folder, logical_date=None, events=(), **keys):
    result = {"day": "{{format_date(not_null(run.data_interval_start, now()), '%Y-%m-%d')}}", "run": "{{run}}"}
    pipeline = lay_out({"stages": [COPY], "result": result, **keys}, folder)
    store, schedule = open_store(str(folder / "work"), create=True), schedule_at(logical_date, pipeline, events)
    return plain(LocalRunner(open_run(store, pipeline, "test", {}, schedule=schedule)).finish())


@pytest.mark.parametrize(
    ("zone", "start", "end"),
    [
        ("UTC", "2026-03-29T00:00:00Z", "2026-03-30T00:00:00Z"),
        ("Europe/Oslo", "2026-03-29T00:00:00+01:00", "2026-03-30T00:00:00+02:00"),
        ("Pacific/Honolulu", "2026-03-29T00:00:00-10:00", "2026-03-30T00:00:00-10:00"),
    ],
)
def test_a_runs_day_is_the_local_one(tmp_path, zone, start, end):
    found = facts(tmp_path, "2026-03-29", schedule="@daily", timezone=zone)

    assert found["day"] == "2026-03-29"
    assert [found["run"][name] for name in ("logical_date", "data_interval_start", "data_interval_end")] == [
        start,
        start,
        end,
    ]


def test_events_are_pinned_and_checked(tmp_path):
    event = {"asset": "orders", "extra": {"n": 1}, "dag_id": None, "run_id": None, "at": None}

    assert facts(tmp_path, events=[{"asset": "orders", "extra": {"n": 1}}])["run"]["events"] == [event]
    assert redrive({"stages": [COPY], "result": "{{run.events}}"}, tmp_path) == [event]
    with pytest.raises(InvalidInputError, match="unknown field `path`"):
        facts(tmp_path, events=[{"path": "a.csv"}])


def publishing(extra):
    return {"stages": [COPY], "publish": [{"asset": "a", "extra": extra}]}


def test_a_run_stores_what_it_publishes(tmp_path):
    run(publishing({"n": "{{input.n}}"}), tmp_path, {"n": 2})
    stored = stored_run(tmp_path)

    assert latest_outcome(stored.store, stored.result_folder).member("extras", stored.store) == [{"n": 2}]


@pytest.mark.parametrize(
    ("value", "reason"),
    [([1], "must be an object"), ({"a": "x" * 70_000}, "64 KB"), ({"a": [2**70]}, "64 bits"), ({"\0": 1}, "NUL")],
)
def test_an_extra_that_airflow_cannot_take_fails_the_run(tmp_path, value, reason):
    with pytest.raises(BatchError, match=rf"publish\[0\].extra .*{reason}"):
        run(publishing("{{input.it}}"), tmp_path, {"it": value})

    assert not stored_run(tmp_path).end().succeeded


@pytest.mark.parametrize(
    ("pipeline", "problem"),
    [
        (publishing("text"), "must be an object"),
        (publishing({"a": "{{stages.cpy.output}}"}), "Did you mean 'copy'"),
        ({"stages": [COPY], "publish": [{"asset": "{{input.a}}"}]}, "cannot be a template"),
        ({"stages": [COPY], "publish": [{"asset": "a"}, {"asset": "a"}]}, "updates an asset once"),
        ({"stages": [REVIEW], "tasks": "one"}, "no task of its own"),
        ({"stages": [stage("part", "include", {"path": "part.json"})], "tasks": "one"}, "no task of its own"),
        ({"stages": loop(REVIEW)}, "loop"),
        ({"stages": [stage("review", "approval", {"subject": "?", "approvers": []})]}, "approvers"),
    ],
)
def test_mistakes_are_refused(tmp_path, pipeline, problem):
    part = '{"stages": [{"id": "ask", "component": "approval", "config": {"subject": "?"}}]}'
    with pytest.raises(InvalidPipelineError, match=problem):
        lay_out(pipeline, tmp_path, {"part.json": part})


def test_an_approval_holds_until_the_work_before_it_changes(tmp_path):
    def pipeline(data, last="1 / 0"):
        write = stage("write", "write_file", {"data": data, "path": "out.json"})
        return {"stages": [write, {**REVIEW, "depends_on": ["write"]}, transform("last", last, depends_on=["review"])]}

    with pytest.raises(BatchError, match="--approve review"):
        run(pipeline([1]), tmp_path)
    again = redriven(stored_run(tmp_path), lay_out(pipeline([1]), tmp_path))
    ApprovalRunner(again, again.stage("review")).approve("ada")
    with pytest.raises(BatchError, match="Stage 'last' failed"):
        LocalRunner(again).finish()

    assert redrive(pipeline([1], "by"), tmp_path) == "ada"
    with pytest.raises(BatchError, match="Nobody has approved"):
        redrive(pipeline([2], "by"), tmp_path)  # The writer's output is the same: this path, and one row.


def test_values_in_a_body_stay_text():
    chance, markdown = random.Random(1), MarkdownIt("commonmark").enable(["table", "strikethrough"])
    pieces = [*string.punctuation, "\n\n", " ", "a", "1", "![x](y)", "<b>", "&amp;", "é"]
    for _ in range(200):
        value = "".join(["", *chance.choices(pieces, k=12), "z"])
        _, inline, _ = markdown.parse(join_markdown([(value, True)]))

        assert [(each.type, each.content) for each in inline.children] == [("text", " ".join(value.split()))]


def test_the_log_says_what_each_stage_did_and_what_a_redrive_keeps(tmp_path, caplog):
    caplog.set_level(logging.INFO, "airflow_batch.engine.runners.summaries")
    write = stage("write", "write_file", {"data": "{{stages.make.output}}", "path": "out.json"})
    stages = [transform("make", "[`1`, `2`]"), write]

    with pytest.raises(BatchError):
        run({"stages": [*stages, transform("last", "1 / 0", depends_on=["write"])]}, tmp_path)
    redrive({"stages": [*stages, transform("last", "`1`", depends_on=["write"])]}, tmp_path)

    lines = [each.getMessage() for each in caplog.records if each.name.endswith("summaries")]
    assert [re.sub(r"[\d.]+ s\b", "N s", line) for line in lines] == [
        "Stage 'make' (json_transform) succeeded in N s: 2 rows.",
        f"Stage 'write' (write_file) succeeded in N s: 2 rows to {tmp_path}/out.json.",
        "Kept from before: make, write. To run now: last.",
        "Stage 'last' (json_transform) succeeded in N s.",
    ]


@pytest.mark.parametrize(
    "field",
    [
        {"writeOnly": True, "default": "hunter2"},
        {"$ref": "#/$defs/secret", "default": "hunter2"},
        {"properties": {"key": {"format": "password", "default": "hunter2"}}},
        {"properties": {"key": {"writeOnly": True}}, "default": {"key": "hunter2"}},
    ],
)
def test_a_secret_may_have_no_default_unless_a_run_has_pinned_it(tmp_path, field):
    pipeline = {"input": {"properties": {"it": field}, "$defs": {"secret": {"writeOnly": True}}}, "stages": [COPY]}

    with pytest.raises(InvalidPipelineError, match="A secret cannot have a default") as raised:
        lay_out(pipeline, tmp_path)

    assert "hunter2" not in str(raised.value)
    assert rebuild_pipeline({"p.pipeline.json": json.dumps(pipeline)}, tmp_path / "p.pipeline.json").stages
