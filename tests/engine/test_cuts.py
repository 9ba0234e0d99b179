"""However its records are cut into tasks, blocks and groups, a run gives what a plain Python loop does."""

import random
from contextlib import suppress
from fractions import Fraction
from functools import partial

import pytest

from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from tests.engine.rig import Service, stats
from tests.support.running import RUN_ID, loop, python, report, run, stage, stored_run, transform

pytestmark = pytest.mark.usefixtures("small_sizes")


def grow(n):
    if n % 7 == 3:
        raise ValueError("unlucky")
    return n + 1


async def grow_async(n):
    return grow(n)


def grow_all(group):
    return [grow(n) for n in group]


def inverse(n):
    return 2520 % (n % 11)


def link(kind, id, chance):
    """A loop's stages of some kind, and what they do to a number; None filters it out."""
    bulk = {"results": "@", "isolate": True, **chance.choice([{"size": chance.randint(1, 9)}, {"max_bytes": 24}])}
    inner = loop(
        transform(f"{id}_in", "@ * 2"), id=f"{id}_loop", items=["{{record.value}}", 1], parallel=chance.random() < 0.5
    )
    return {
        "transform": ([transform(id, "`2520` % (@ % 11)")], inverse),
        "filter": ([stage(id, "filter", {"condition": "item % 5 != 1"})], lambda n: n if n % 5 != 1 else None),
        "when": ([transform(id, "@ + 3", when="record.value % 2 == 0")], lambda n: n if n % 2 else n + 3),
        "sync": (kind == "sync" and [python(id, grow)], grow),
        "async": (kind == "async" and [python(id, grow_async)], grow),
        "bulk": (kind == "bulk" and [python(id, grow_all, bulk=bulk)], grow),
        "nested": ([*inner, transform(id, "sum(@)")], lambda n: 2 * n + 2),
    }[kind]


def model(items, functions):
    output, failures, filtered, total = [], [], 0, 0
    for index, item in enumerate(items):
        value = item
        for stage_id, function in functions.items():
            try:
                value = function(value)
            except (ValueError, ZeroDivisionError):
                failures.append([index, item, stage_id])
                break
            if value is None:
                filtered += 1
                break
        else:
            total += value
            output.append({"index": index, "value": value, "third": value / 3, "total": total})
    return output, failures, stats(len(output), len(failures), filtered), total


@pytest.mark.parametrize("seed", range(100))
def test_a_loop_and_what_follows_it_agree_with_the_model(seed, tmp_path, checkpoint_every, limits):
    chance = random.Random(seed)
    checkpoint_every(chance.choice([0.0002, 1]))
    limits(window_blocks=chance.choice([1, 256]))
    items = [chance.randrange(1000) for _ in range(chance.choice([0, 1, 5, 17, 60, 150]))]
    kinds = chance.choices(["transform", "filter", "when", "sync", "async", "bulk", "bulk", "nested"], k=3)
    links = {f"s{number}": link(kind, f"s{number}", chance) for number, kind in enumerate(kinds)}
    output, failures, counts, total = model(items, {id: function for id, (_, function) in links.items()})

    parallel = chance.random() < 0.5
    body = [each for stages, _ in links.values() for each in stages]
    shape = {"index": "{{context.index}}", "value": "{{record.value}}", "third": "{{record.value / 3}}"}
    if parallel:
        output, total = [{key: each[key] for key in shape} for each in output], 0
    else:
        body.append(stage("add", "variable_set", {"name": "total", "value": "{{context.total + record.value}}"}))
        shape["total"] = "{{context.total}}"
    body.append(stage("shape", "json_transform", {"data": shape}))
    for each in body:
        if each["component"] == "foreach":
            each["config"] |= {"item_variable": "part", "index_variable": "place"}
    stages = loop(
        *body,
        items="{{stages.read.output}}",
        parallel=parallel,
        max_parallel=chance.randint(1, 5),
        items_per_task=chance.choice(["auto", "auto", 7, 40, 1 if len(items) < 20 else 19]),
        block_size=chance.choice(["auto", "auto", 1, 4, 25]),
        break_on_error=False,
        fail_if_all_fail=False,
        variables={"total": 0},
    )
    stages[0]["config"]["loop_stages"] = [each["id"] for each in body if not each["id"].endswith("_in")]
    pipeline = {
        "stages": [
            stage("read", "read_file", {"path": "items.jsonl"}),
            *stages,
            stage("large", "filter", {"items": "{{stages.each.output}}", "condition": "item.value > 5"}),
        ],
        "result": {
            "failures": "{{stages.each.failures[*].[index, item, stage]}}",
            "large": "{{stages.large.output}}",
            "count": "{{length(stages.large.output)}}",
            "sum": "{{sum(stages.each.output[*].third)}}",
            "max": "{{max(stages.large.output[*].value)}}",
            "last": "{{not_null(stages.each.output[-1], `null`)}}",
        },
    }
    lines = "".join(f"{item}\n" for item in items)
    result = run(pipeline, tmp_path, files={"items.jsonl": lines}, workers=chance.choice([1, 1, 1, 2, 3]))

    large = [each for each in output if each["value"] > 5]
    assert result == {
        "failures": failures,
        "large": large,
        "count": len(large),
        "sum": float(sum(Fraction(repr(each["third"])) for each in output)),
        "max": max((each["value"] for each in large), default=None),
        "last": output[-1] if output else None,
    }
    found = report(tmp_path)
    assert (found["output"], found["stats"], found["variables"]) == (output, counts, {"total": total})


@pytest.mark.parametrize("seed", range(40))
def test_redrives_that_mend_a_record_at_a_time_end_as_an_undisturbed_run(seed, tmp_path, checkpoint_every):
    chance = random.Random(seed)
    checkpoint_every(chance.choice([0.0002, 1]))
    items, parallel = list(range(100, 130)), chance.random() < 0.3
    services = [Service(*chance.sample(items, 2)) for _ in range(3)]
    body = [stage("skip", "filter", {"condition": "item % 7 != 0"})]
    for number, service in enumerate(services):
        bulk = chance.choice([None, {"size": chance.randint(1, 8)}, {"max_bytes": 20}])
        target = partial(lambda service, group: list(map(service, group)), service) if bulk else service
        keys = {"bulk": {**bulk, "isolate": chance.random() < 0.5}} if bulk else {}
        body.insert(chance.randint(0, len(body)), python(f"s{number}", target, **keys))
    if not parallel:
        add = stage("add", "variable_set", {"name": "total", "value": "{{context.total + context.item}}"})
        body.insert(chance.randint(0, len(body)), add)
    sizes = {"items_per_task": chance.choice(["auto", 11]), "block_size": chance.choice(["auto", 9])}
    pipeline = {"stages": loop(*body, items=items, parallel=parallel, variables={"total": 0}, **sizes)}
    order = [each["id"] for each in body]
    kept = [n for n in items if n % 7]
    total = 0 if parallel else sum(kept if order.index("skip") < order.index("add") else items)

    done = set()
    for _ in range(8):
        with suppress(BatchError):
            run(pipeline, tmp_path, run_id=RUN_ID)
        found = report(tmp_path)
        assert done.isdisjoint(n for service in services for n in service.calls)
        done |= set(found["output"])
        if not found["failures"]:
            break
        for service in services:
            service.refuses, service.calls = service.refuses - set(service.calls), []
    assert (found["output"], found["variables"]) == (kept, {"total": total})


def test_small_sizes_do_bring_segments_ranges_and_pushdowns(tmp_path):
    pipeline = {"stages": loop(transform("t", "{n: @}"), parallel=True), "result": "{{sum(stages.each.output[*].n)}}"}
    assert run(pipeline, tmp_path, {"items": list(range(300))}, workers=2) == sum(range(300))
    stored = stored_run(tmp_path)
    plan, output = (
        latest_plan(stored.store, stored.stage_folder("each"), LoopPlan),
        stored.outcome("each").report["output"],
    )
    assert len(plan.items) > 1
    assert len(plan.ranges) == 2
    assert all(segment.folds for segment in StoredList(stored.store, output.lists[0][1]).segments)


def test_a_tap_that_fails_leaves_the_error_to_its_own_stage(tmp_path):
    total = stage("total", "json_transform", {"data": "{{stages.each.output}}", "expression": "sum(@)"})
    with pytest.raises(Exception, match="Stage 'total' failed"):
        run({"stages": [*loop(transform("t", "@")), total]}, tmp_path, {"items": [*range(99), "x"]})
    assert report(tmp_path)["stats"] == stats(100)
