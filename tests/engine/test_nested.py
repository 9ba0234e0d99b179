"""A nested loop's finished records never run again, and its failures are shown and redriven."""

import time

import pytest

from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.engine.state.watermarks import read_watermark
from airflow_batch.errors import BatchError
from tests.engine.rig import Killed, Service, WatchedStore
from tests.support.running import RUN_ID, loop, python, redrive, report, run, stage, stored_run

ROWS = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def nested(*inner_stages, before=(), after=(), items=ROWS, outer=None, **config):
    inner = loop(*inner_stages, id="inner", items="{{context.row}}", index_variable="place", **config)
    order = [each["id"] for each in (*before, inner[0], *after)]
    config = {"items": items, "loop_stages": order, "item_variable": "row", **(outer or {})}
    return {"stages": [stage("each", "foreach", config), *before, *inner, *after]}


def nested_failures(folder):
    stored = stored_run(folder)
    commits = StageCommits.read(stored.store, latest_plan(stored.store, stored.stage_folder("each")))
    return [(each["index"], each["loop"], each["inner"], each["item"]) for each in commits.nested_failures]


@pytest.mark.parametrize("bulk", [None, {"size": 2}], ids=["single", "bulk"])
@pytest.mark.parametrize("parallel", [False, True])
def test_tolerated_failures_are_shown_and_redriven_alone(bulk, parallel, tmp_path, caplog):
    service, before, after, keys = Service(5), [], [], {"bulk": bulk} if bulk else {}
    pipeline = nested(
        python("call", service),
        before=[python("before", lambda value: before.extend(value if bulk else [value]), **keys)],
        after=[python("after", lambda value: after.extend(value if bulk else [value]) or value, **keys)],
        outer={"parallel": parallel},
        max_failed_records=1,
    ) | {"watermark": {"initial": 0, "next": 1}}
    assert run(pipeline, tmp_path) == [[1, 2, 3], [4, 6], [7, 8, 9]]
    assert nested_failures(tmp_path) == [(1, "inner", [1], 5)]
    assert "refused 5" in caplog.text
    assert read_watermark(stored_run(tmp_path).store, "test", 0).value == 0

    service.calls.clear()
    redrive(pipeline, tmp_path)
    assert (service.calls, len(after)) == ([5], 3)

    service.mend()
    assert redrive(pipeline, tmp_path) == ROWS
    assert (service.calls, sorted(before), after[3:]) == ([5], ROWS, [[4, 5, 6]])
    assert (nested_failures(tmp_path), read_watermark(stored_run(tmp_path).store, "test", 0).value) == ([], 1)


@pytest.mark.parametrize("items", [ROWS, [[0], *ROWS]], ids=["same items", "edited items"])
def test_a_failed_outer_record_keeps_its_inner_successes(items, tmp_path):
    service = Service(5)
    with pytest.raises(BatchError):
        run(nested(python("call", service)), tmp_path)
    service.mend()
    assert redrive(nested(python("call", service), items=items), tmp_path) == items
    assert [n for n in service.calls if n] == [5, 6, 7, 8, 9]


def test_a_long_nested_loop_is_checkpointed_by_itself(tmp_path, checkpoint_every):
    checkpoint_every(0.002)
    calls, dead = [], []

    def call(n):
        if n == 15 and not dead:
            dead.append(True)
            raise Killed
        time.sleep(0.003)
        calls.append(n)
        return n

    def before(number, key):
        if dead:
            raise Killed

    pipeline = nested(python("call", call), items=[list(range(20))])
    with pytest.raises(Killed):
        run(pipeline, tmp_path, store=WatchedStore(tmp_path, before))
    assert run(pipeline, tmp_path, run_id=RUN_ID) == [list(range(20))]
    assert calls == list(range(20))


def test_an_inner_loop_s_variables_count_each_record_once(tmp_path):
    service = Service(5)
    add = stage("add", "variable_set", {"name": "sum", "value": "{{context.sum + record.value}}"})
    total = stage("total", "json_transform", {"data": "{{stages.inner.variables.sum}}"})
    pipeline = nested(python("call", service), add, after=[total], variables={"sum": 0}, max_failed_records=1)
    assert run(pipeline, tmp_path) == [6, 10, 24]
    service.mend()
    assert (redrive(pipeline, tmp_path), service.calls) == ([6, 15, 24], [5])


def test_inner_records_keep_their_keys_when_they_move(tmp_path):
    rows, keys = [[1, 2]], {}

    def call(n, key):
        assert keys.setdefault(key, n) == n
        if n == 2 and len(rows[0]) == 2:
            raise ValueError
        return n

    inner = loop(
        python("call", call, {"args": {"n": "{{record.value}}", "key": "{{record.key}}"}}),
        id="inner",
        items="{{record.value}}",
    )
    outer = stage("each", "foreach", {"items": [0], "loop_stages": ["list", "inner"], "item_variable": "row"})
    inner[0]["config"]["index_variable"] = "place"
    pipeline = {"stages": [outer, python("list", rows.__getitem__), *inner]}
    with pytest.raises(BatchError):
        run(pipeline, tmp_path)
    rows[0] = [0, 1, 2]
    assert (redrive(pipeline, tmp_path), len(keys)) == ([[0, 1, 2]], 3)


def test_failures_three_loops_deep(tmp_path):
    service = Service(4)
    inner = loop(
        python("call", service), id="inner", items="{{context.pair}}", index_variable="k", break_on_error=False
    )
    names = {"item_variable": "pair", "index_variable": "j"}
    middle = stage("middle", "foreach", {"items": "{{context.row}}", "loop_stages": ["inner"], **names})
    items = [[[1, 2], [3, 4]], [[5, 6]]]
    outer = stage("each", "foreach", {"items": items, "loop_stages": ["middle"], "item_variable": "row"})
    run(pipeline := {"stages": [outer, middle, *inner]}, tmp_path)
    assert nested_failures(tmp_path) == [(0, "inner", [1, 1], 4)]
    service.mend()
    assert (redrive(pipeline, tmp_path), service.calls, report(tmp_path)["failures"]) == (items, [4], [])
