"""`on_failed_records`."""

from contextlib import nullcontext

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError
from tests.support.running import lay_out, loop, python, redrive, run, stage, transform


@pytest.fixture
def alerts():
    return []


@pytest.fixture
def alert(alerts):
    return python("alert", lambda failed: alerts.append(failed), {"args": {"failed": "{{run.failed}}"}})


def inverting(*further, expression="1 / @", **config):
    stages = [*further, *loop(transform("invert", expression), **config), transform("after", "@", depends_on=["each"])]
    return {"stages": stages, "on_failed_records": [further[0]["id"]]}


@pytest.mark.parametrize(("items", "count"), [([1], 0), ([0, 1], 1), ([0, 0], 2)], ids=["well", "tolerated", "failed"])
def test_it_runs_once_if_any_record_has_failed(tmp_path, alert, alerts, items, count):
    with pytest.raises(BatchError, match="each") if count == 2 else nullcontext():
        run(inverting(alert, max_failed_records=1), tmp_path, {"items": items})
    assert alerts == [{"count": count, "stages": {"each": count}, "url": None}] * bool(count)


def test_a_redrive_alerts_only_of_what_still_fails(tmp_path, alert, alerts):
    run(inverting(alert, max_failed_records=-1), tmp_path, {"items": [0, None, 1]})
    redrive(inverting(alert, expression="1 + @", max_failed_records=-1), tmp_path)
    redrive(inverting(alert, expression="@", max_failed_records=-1), tmp_path)
    assert [each["count"] for each in alerts] == [2, 1]


def test_its_own_when_also_counts(tmp_path, alert, alerts):
    pipeline = inverting(alert | {"when": "run.failed.count > 1"}, max_failed_records=-1)
    run(pipeline, tmp_path, {"items": [0, 1]})
    run(pipeline, tmp_path, {"items": [0, 0, 1]})
    assert [each["count"] for each in alerts] == [2]


def test_it_may_be_a_loop_or_an_include_and_nested_failures_count(tmp_path, alerts):
    told = loop(python("tell", alerts.append), id="told", items="{{keys(run.failed.stages)}}")
    included = stage("more", "include", {"path": "more.json", "input": {"count": "{{run.failed.count}}"}})
    inner, invert = loop(transform("invert", "1 / @"), id="inner", items="{{record.value}}", max_failed_records=-1)
    pipeline = {"stages": [*loop(inner), invert, *told, included], "on_failed_records": ["told", "more"]}
    more = '{"stages": [{"id": "w", "component": "write_file", "config": {"data": "{{input}}", "path": "n.json"}}]}'
    assert run(pipeline, tmp_path, {"items": [[1]]}, {"more.json": more}) == [[1]]
    assert (alerts, (tmp_path / "n.json").exists()) == ([], False)
    run(pipeline, tmp_path, {"items": [[0, 1, 0]]})
    assert (alerts, "".join((tmp_path / "n.json").read_text().split())) == (["each"], '{"count":2}')


@pytest.mark.parametrize(
    ("listed", "further", "message"),
    [
        (["alerts"], {}, "Did you mean 'alert'"),
        (["alert", "invert"], {}, "already belongs to the loop 'each'"),
        (["alert", "alert"], {}, "already belongs to this list"),
        (["alert", "each", "other"], {}, "no record could fail"),
        ([], {}, "List this one in on_failed_records"),
        (["alert"], {"depends_on": ["alert"]}, "runs after all others"),
    ],
)
def test_mistakes_are_named(tmp_path, alert, listed, further, message):
    stages = [alert, *loop(transform("invert", "1 / @")), transform("other", "@", **further)]
    with pytest.raises(InvalidPipelineError, match=message):
        lay_out({"stages": stages, "on_failed_records": listed}, tmp_path)
