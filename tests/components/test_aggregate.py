import tracemalloc
from decimal import Decimal
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.errors import BatchError
from airflow_batch.expressions import aggregation, parse_expression, search
from airflow_batch.expressions.aggregation import Aggregation, parse_metric
from airflow_batch.expressions.operators import equal
from airflow_batch.values import LazyList
from tests.support.expressions import Blocks, exact
from tests.support.running import loop, run, stage
from tests.support.spilling import run_stage, spilling


def aggregated(folder, items, **config):
    stages = [stage("g", "aggregate", {"items": "{{input.items}}", **config})]
    return run({"stages": stages}, folder, input={"items": items, "rate": 2})


def rows_of(items, keys, metrics):
    trees = {key: parse_expression(key) for key in keys}, {metric: parse_metric(metric) for metric in metrics}
    return [row for block in Aggregation(*trees).rows(items) for row in block]


def test_keys_are_compared_as_json(tmp_path):
    items = [1, True, 1.0, "1", None, {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, None]
    result = aggregated(tmp_path, items, group_by={"k": "@"}, metrics={"n": "count()"})
    expected = [(1, 2), (True, 1), ("1", 1), (None, 2), ({"a": 1, "b": [2]}, 2)]
    assert exact(result) == exact([{"k": key, "n": count} for key, count in expected])


def test_without_group_by_there_is_one_object_even_for_no_items(tmp_path):
    metrics = {"n": "count()", "sum": "sum(v)", "avg": "avg(v)", "max": "max(v)", "kinds": "count_distinct(v)"}
    assert aggregated(tmp_path, [], metrics=metrics) == {"n": 0, "sum": 0, "avg": None, "max": None, "kinds": 0}


def test_keys_and_metrics_can_hold_templates(tmp_path):
    config = {"group_by": {"big": "@ > {{input.rate}}"}, "metrics": {"cost": "sum(@ * {{input.rate}})"}}
    assert aggregated(tmp_path, [1, 2, 5], **config) == [{"big": False, "cost": 6}, {"big": True, "cost": 10}]


def test_in_a_loop(tmp_path):
    config = {"items": "{{context.item}}", "metrics": {"total": "sum(@ + {{context.index}})"}}
    pipeline = {"stages": loop(stage("g", "aggregate", config)), "result": "{{stages.each.output}}"}
    assert run(pipeline, tmp_path, input={"items": [[1, 2], [1, 2]]}) == [{"total": 3}, {"total": 5}]


@pytest.mark.parametrize(
    ("items", "config", "message"),
    [
        ([], {"metrics": {"m": "summ(v)"}}, "Did you mean 'sum'"),
        ([], {"metrics": {"m": "sum(v) / 2"}}, "must be one call"),
        ([], {"metrics": {"m": "sum()"}}, "takes 1 argument"),
        ([], {"group_by": {"m": "v"}, "metrics": {"m": "count()"}}, "names both"),
        ([{"shop": 1}], {"group_by": {"m": "shpo"}}, "group_by.m: no item has the key shpo. Did you mean 'shop'"),
        ([], {}, "needs `metrics`"),
        (5, {"metrics": {"m": "count()"}}, "items must be a list"),
        ([1, "2"], {"metrics": {"m": "sum(@)"}}, 'metrics.m: sum.. needs numbers, but got the string "2"'),
        ([1, "2"], {"metrics": {"m": "min(@)"}}, "metrics.m: min.. needs all numbers or all strings"),
    ],
)
def test_mistakes(items, config, message, tmp_path):
    with pytest.raises(BatchError, match=message):
        aggregated(tmp_path, items, **config)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.randoms(use_true_random=True))
def test_metrics_agree_with_the_functions_however_the_items_are_cut(random):
    values = random.sample([None, 0, 3, 2**70, 0.1, -1e16, 1e16, 2.0], 3)
    choices = {"k": ["a", "b", True], "j": [1, None], "v": values, "w": ["x", None, [1], True, 1]}
    items = [
        {name: random.choice(options) for name, options in choices.items() if random.random() < 0.98}
        for _ in range(random.randrange(600))
    ]
    keys = random.choice([["k"], ["k", "j"]])
    metrics = {f"{name}(v)": f"{name}([*].v)" for name in ("sum", "avg", "min", "max")}
    metrics |= {"count()": "length(@)", "count(w)": "length([*].w)", "count_distinct(w)": "length(unique([*].w))"}
    metrics = dict(random.sample(list(metrics.items()), random.randint(1, 7)))
    groups = {}
    for item in items:
        groups.setdefault(exact([item.get(key) for key in keys]), []).append(item)
    expected = [
        {key: group[0].get(key) for key in keys} | {name: search(text, group) for name, text in metrics.items()}
        for group in groups.values()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregation, "_RECORDS_BETWEEN_SWEEPS", random.choice([10, 1000]))
        patch.setattr(aggregation, "_BUFFERED_RECORDS", 1)
        assert exact(rows_of(Blocks(items, [random.randint(1, 90)]), keys, metrics)) == exact(expected)


@pytest.mark.parametrize("seed", range(10))
def test_spilled_groups_give_the_same_rows(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(aggregation, "_BUFFERED_RECORDS", 1)
    many = [*range(30), 2.0, True, None, "2", [1, {"a": 2.0}], [1.0, {"a": 2}], "long " * 40]
    choices = {
        "k": many + ["frequent"] * 40,
        "j": [1, None],
        "v": [None, 3, 0.1, 2**70, Decimal("0.1234567890123456789")],
    }
    items = [{"w": random.choice(many)} | {k: random.choice(v) for k, v in choices.items()} for _ in range(300)]
    metrics = ["count()", "count(w)", "count_distinct(w)", "count_distinct(v)", "sum(v)", "avg(v)", "min(v)", "max(v)"]
    config = {
        "group_by": {key: key for key in ["k", "j"][: seed % 3]},
        "metrics": {metric: metric for metric in random.sample(metrics, random.randint(seed % 3 == 0, 8))},
    }
    expected = run_stage("aggregate", config, items=items)
    with spilling() as queries:
        assert equal(run_stage("aggregate", config, items=Blocks(items, [7, 30])), expected)
    assert queries


def test_memory_does_not_follow_the_items():
    class Generated(LazyList):
        def blocks(self):
            return ([[n % 2, start + n / 7] for n in range(500)] for start in range(200))

    tracemalloc.start()
    try:
        rows = rows_of(Generated(), ["[0]"], ["sum([1])"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows[0]["sum([1])"] == sum(Decimal(repr(value)) for key, value in Generated() if key == 0)
    assert peak < 1_500_000


def test_a_field_named_item_is_told_from_a_filters_habit(tmp_path):
    def total(metric, items):
        summary = stage("a", "aggregate", {"items": items, "metrics": {"n": metric}})
        return run({"stages": [summary]}, tmp_path)["n"]

    assert total("sum(item.price)", [{}, {"item": {"price": 2}}]) == 2
    assert total("sum(item.price)", []) == total("sum(@.item.price)", [{"price": 2}]) == 0
    with pytest.raises(BatchError, match="so write price;"):
        total("sum(item.price)", [{"price": 2}])
    with pytest.raises(BatchError, match="so write price;"):
        total("sum(item.price)", [{"note": "@.item"}])
