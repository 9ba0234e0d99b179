"""What becomes of each record: limits, accept, filters, variables and nested loops."""

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.expressions.source import _RUNTIME
from tests.engine.rig import Service, stats
from tests.support.running import loop, python, report, run, stage, transform

TEN = {"items": list(range(10))}


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("per_task", ["auto", 1, 3])
@pytest.mark.parametrize(
    ("config", "refused", "setting"),
    [
        ({}, 1, r"max_failed_records \(0\)"),
        ({"max_failed_records": 2}, 2, None),
        ({"max_failed_records": 2}, 3, r"max_failed_records \(2\)"),
        ({"max_failed_percent": 30}, 3, None),
        ({"max_failed_percent": 29.9}, 3, r"max_failed_percent \(29.9\)"),
        ({"max_failed_percent": 90, "max_failed_records": 1}, 2, "max_failed_records"),
        ({"break_on_error": False}, 9, None),
        ({"break_on_error": False}, 10, "fail_if_all_fail"),
        ({"max_failed_records": -1, "fail_if_all_fail": False}, 10, None),
    ],
)
def test_limits_count_over_all_tasks(config, refused, setting, per_task, parallel, tmp_path):
    service = Service(*[1, 4, 7, 0, 2, 3, 5, 6, 8, 9][:refused])
    pipeline = {"stages": loop(python("call", service), parallel=parallel, items_per_task=per_task, **config)}
    if setting is None:
        assert run(pipeline, tmp_path, TEN) == [n for n in range(10) if n not in service.refuses]
        return
    with pytest.raises(BatchError, match=setting) as caught:
        run(pipeline, tmp_path, TEN)
    assert f"x ValueError in 'call', first at record {min(service.refuses)}" in str(caught.value)
    if not parallel:
        assert service.calls == list(range(max(service.refuses) + 1))


def test_a_failed_record_goes_on_through_the_stages_that_accept_it(tmp_path):
    seen = []
    note = {"data": ["{{context.item}}", "{{record.errors[*].stage}}", "{{stages.first.output}}"]}
    stages = loop(
        python("first", Service(1)),
        python("second", Service(1, 2), accept="all"),
        python("dead", seen.append, note, accept="only_failures"),
        stage("drop", "filter", {"condition": "`false`"}, accept="only_failures"),
        transform("last", "@ + 10"),
        max_failed_records=-1,
    )
    assert run({"stages": stages}, tmp_path, {"items": [0, 1, 2]}) == [10]
    assert seen == [[1, ["first", "second"], None], [2, ["second"], 2]]
    found = report(tmp_path)
    assert found["stats"] == stats(1, 2)
    assert found["failures"][0] == {
        "index": 1,
        "item": 1,
        "stage": "first",
        "type": "ValueError",
        "message": "refused 1",
    }


def test_null_and_empty_results_are_results(tmp_path):
    items = [None, 0, [], False, ""]
    assert run({"stages": loop(transform("t", "@"))}, tmp_path, {"items": items}) == items


def test_on_complete_follows_a_failed_loop_and_other_stages_do_not(tmp_path):
    seen = []
    stages = [
        *loop(python("call", Service(2)), on_complete=["one", "two"]),
        python("one", seen.append, {"data": "{{stages.each.output}}"}),
        python("two", seen.append, {"data": "{{stages.each.failures[*].item}}"}),
        python("later", seen.append, {"data": "{{stages.each.output}}"}),
    ]
    with pytest.raises(BatchError, match="Loop 'each' failed"):
        run({"stages": stages}, tmp_path, TEN)
    assert seen == [[0, 1], [2]]


def test_on_complete_does_not_follow_a_loop_that_never_started(tmp_path):
    stages = [*loop(transform("t", "@"), on_complete=["one"]), python("one", service := Service(), {"data": 1})]
    with pytest.raises(BatchError, match="must be a list"):
        run({"stages": stages}, tmp_path, {"items": 5})
    assert service.calls == []


def test_a_loop_that_is_passed_over_gives_null(tmp_path):
    stages = loop(python("call", service := Service()))
    stages[0]["when"] = "`false`"
    assert (run({"stages": stages}, tmp_path, TEN), service.calls) == (None, [])


def test_on_complete_is_passed_over_with_its_loop(tmp_path):
    done = python("done", service := Service(), {"data": "{{stages.each.stats.total}}"})
    stages = [*loop(transform("t", "@"), on_complete=["done"]), done]
    stages[0]["when"] = False
    assert (run({"stages": stages, "result": "{{stages.done.output}}"}, tmp_path, TEN), service.calls) == (None, [])


def test_a_variable_that_nests_without_end_is_explained(tmp_path):
    stages = loop(stage("wrap", "variable_set", {"name": "v", "value": "{{[context.v]}}"}), variables={"v": 0})
    with pytest.raises(BatchError, match="nested far more than the 200 levels"):
        run({"stages": stages}, tmp_path, {"items": [0] * 20_000})


def test_a_failed_record_leaves_the_variables_alone_and_a_filtered_one_does_not(tmp_path):
    stages = loop(
        stage("add", "variable_set", {"name": "seen", "value": "{{[context.seen, [context.item]][]}}"}),
        stage("skip", "filter", {"condition": "item != 2"}),
        python("call", Service(1)),
        variables={"seen": []},
        max_failed_records=1,
        items_per_task=1,
    )
    run({"stages": stages}, tmp_path, {"items": [0, 1, 2, 3]})
    assert report(tmp_path)["variables"] == {"seen": [0, 2, 3]}


@pytest.mark.usefixtures("small_sizes")
def test_a_variable_may_hold_a_stored_list(tmp_path):
    stages = loop(
        python("many", lambda n: iter([n] * 50)),
        stage("keep", "variable_set", {"name": "last", "value": "{{record.value}}"}),
        variables={"last": None},
    )
    run({"stages": stages}, tmp_path, {"items": [1, 2]})
    assert report(tmp_path)["variables"] == {"last": [2] * 50}


def inner(*stages, **config):
    names = {"item_variable": "cell", "index_variable": "column"}
    return loop(*stages, id="inner", items="{{context.item}}", **names, **config)


def outer(stages, ids=("inner",), **config):
    return {"stages": [stage("each", "foreach", {"items": "{{input.items}}", "loop_stages": ids, **config}), *stages]}


@pytest.mark.parametrize("outer_parallel", [False, True])
@pytest.mark.parametrize("inner_parallel", [False, True])
def test_an_inner_loop_that_fails_fails_its_outer_record(outer_parallel, inner_parallel, tmp_path):
    place = stage("place", "json_transform", {"data": "{{context.index}}.{{context.column}}={{record.value}}"})
    stages = inner(python("call", Service(4)), place, parallel=inner_parallel)
    pipeline = outer(stages, parallel=outer_parallel, max_failed_records=1)
    assert run(pipeline, tmp_path, {"items": [[1, 2], [3, 4], [], [5]]}) == [["0.0=1", "0.1=2"], [], ["3.0=5"]]
    [failure] = report(tmp_path)["failures"]
    assert (failure["index"], failure["stage"], failure["type"]) == (1, "inner", "LoopFailedError")
    assert "refused 4" in failure["message"]


def test_an_inner_loop_has_its_own_variables_failures_and_on_complete(tmp_path):
    seen = []
    add = stage("add", "variable_set", {"name": "sum", "value": "{{context.sum + context.cell}}"})
    summary = ["{{stages.inner.variables.sum}}", "{{stages.inner.failures[*].item}}"]
    stages = [
        *inner(python("call", Service(0)), add, variables={"sum": 0}, on_complete=["done"], max_failed_records=1),
        python("done", seen.append, {"data": summary}),
    ]
    assert run(outer(stages, max_failed_records=1), tmp_path, {"items": [[1, 0, 2], [5, 0, 0, 5]]}) == [[1, 2]]
    assert seen == [[3, [0]], [5, [0, 0]]]


def test_each_inner_record_has_a_key_of_its_own(tmp_path):
    pipeline = outer(inner(stage("key", "json_transform", {"data": "{{record.key}}"})))
    assert len({key for row in run(pipeline, tmp_path, {"items": [[1, 1], [1, 1]]}) for key in row}) == 4


def test_very_many_failures_make_a_short_log(tmp_path, caplog):
    def refuse(n):
        raise ValueError(f"no {'abcdefghij'[n % 10] * (n % 97)} for {n}")

    caplog.set_level("INFO")
    with pytest.raises(BatchError, match="20,000 x ValueError") as caught:
        run({"stages": loop(python("call", refuse), break_on_error=False)}, tmp_path, {"items": list(range(20_000))})
    assert len([record for record in caplog.records if "progress" not in record.name]) < 25
    assert len(str(caught.value)) < 300


@pytest.mark.usefixtures("small_sizes")
@pytest.mark.parametrize(
    "lookup",
    ["get(index_by(stages.table.output, &id), context.item).id", "stages.table.output[?id == $.context.item].id | [0]"],
)
def test_a_lookup_table_is_not_read_for_every_record(lookup, tmp_path, monkeypatch):
    from airflow_batch.lists.stored import StoredList

    read, reads = StoredList._cut, []
    monkeypatch.setattr(StoredList, "_cut", lambda *given, **more: reads.append(given[1].key) or read(*given, **more))
    table = stage("table", "json_transform", {"data": [{"id": n} for n in range(100)]})
    stages = [table, *loop(stage("find", "json_transform", {"data": f"{{{{{lookup}}}}}"}))]
    assert run({"stages": stages}, tmp_path, {"items": list(range(100))}) == list(range(100))
    assert 0 < max(reads.count(key) for key in reads if "/table-" in key) < 8


def test_a_run_without_an_interval_has_no_bounds(tmp_path):
    def reading(template):
        return {"stages": [stage("it", "json_transform", {"data": template})]}

    assert run(reading("{{not_null(run.data_interval_start, 'ever')}}"), tmp_path) == "ever"
    with pytest.raises(BatchError, match="data_interval_start"):
        run(reading("since {{run.data_interval_start}}"), tmp_path)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([transform("t", "prise * 2")], "Did you mean 'price'"),
        ([stage("f", "filter", {"condition": "item.sku != ''"}), transform("t", "prise")], "Did you mean 'price'"),
        ([transform("t", "`1`", into="extra"), transform("u", "[extra, extar]")], "Did you mean 'extra'"),
        (
            [transform("t", "1"), stage("u", "json_transform", {"data": "{{[context.item.skew]}}"})],
            "no column 'skew'",
        ),
        ([stage("f", "filter", {"condition": "item.sku == 7"})], "text"),
    ],
)
def test_a_table_s_columns_are_known_in_a_loop(stages, message, tmp_path):
    read = stage("read", "read_file", {"path": "a.csv", "columns": {"price": "number"}})
    with pytest.raises(BatchError, match=message):
        run(
            {"stages": [read, *loop(*stages, items="{{stages.read.output}}")]},
            tmp_path,
            files={"a.csv": "sku,price\n7,2\n"},
        )


def test_rows_that_a_loop_only_filters_keep_their_columns(tmp_path):
    read = stage("read", "read_file", {"path": "a.csv"})
    stages = [read, *loop(stage("f", "filter", {"condition": "item.sku"}), items="{{stages.read.output}}")]
    with pytest.raises(BatchError, match=r"no column 'skew'\. Known: price, sku"):
        run(
            {"stages": stages, "result": "{{stages.each.output[*].skew}}"},
            tmp_path,
            files={"a.csv": "sku,price\n7,2\n"},
        )


@pytest.mark.parametrize("waits", [False, True])
def test_now_is_each_records_own_time_unless_a_block_takes_none(waits, tmp_path, monkeypatch):
    def tick(clock):
        return str(next(seconds))

    seconds = iter(range(1000))
    monkeypatch.setattr("airflow_batch.expressions.operators.Clock.tick", tick)
    monkeypatch.setattr(_RUNTIME["_clock"], "expiry", 0)
    stages = [python("call", abs)] * waits + [transform("time", "[now(), now()]")]
    times = run({"stages": loop(*stages, items=list(range(20)))}, tmp_path)
    assert times == sorted(times, key=lambda pair: int(pair[0]))
    assert (len({first for first, _ in times}) == 20) is waits
