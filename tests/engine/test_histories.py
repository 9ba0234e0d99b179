"""Random histories of runs, kills, outages, edits, clears, redrives and restarts, held to a plain model.

The promises: a green run's result is that of a clean run; no committed success is called again short of a restart;
and the watermark never passes undone work. test_destinations.py holds state to what it does to a destination.
"""

import shutil
from itertools import count

import pytest

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.watermarks import read_watermark
from tests.engine.rig import World
from tests.support.running import loop, python, stage

QUICK, ALL = 3, 25
HARD = (34, 51, 64, 67, 101, 120, 138, 163, 211)
"""Seeds whose histories are rare, such as an old run that moves the watermark partway."""
SEEDS = [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(ALL), *HARD)]
REPEATS = {"retry": {"attempts": 2, "delay": 0, "on": ["ConnectionError"]}}


@pytest.fixture(autouse=True)
def _short_pauses(limits):
    limits(first_probe_seconds=0.001, longest_probe_seconds=0.002, outage_poll_seconds=0.001)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_run_through_thick_and_thin(seed, tmp_path):
    world = World(tmp_path, seed)
    chance, is_nested, factor = world.chance, seed % 2 == 1, 1
    config = {
        "block_size": 1,
        "max_failed_records": chance.choice([0, 2, -1]),
        "items_per_task": chance.choice([3, "auto"]),
    }
    config |= chance.choice([{}, {"key": "id"}, {"parallel": True}])
    files = {name: [{"id": f"{name}{n}", "good": chance.random() < 0.8} for n in range(4)] for name in "ab"}

    def send(row, part=""):
        if not row["good"]:
            raise ValueError("bad row")
        world.call(row["id"] + part)
        return row["id"] + part

    def pipeline():
        body = [python("call", send, **REPEATS)]
        if is_nested:
            call = python("call", send, {"args": {"row": "{{context.item}}", "part": "{{context.part}}"}}, **REPEATS)
            names = {"item_variable": "part", "index_variable": "place"}
            body = loop(call, id="inner", items=["x", "y"], max_failed_records=1, **names)
        each = stage("each", "foreach", {"items": "{{stages.read.output}}", "loop_stages": [body[0]["id"]], **config})
        return {
            "stages": [
                stage("read", "read_file", {"path": "in/*.jsonl"}),
                each,
                *body,
                stage("factor", "json_transform", {"data": factor}),
            ],
            "result": {
                "out": "{{stages.each.output}}",
                "factor": "{{stages.factor.output}}",
                "stats": "{{stages.each.stats}}",
            },
        }

    def names_of(row):
        return [row["id"] + part for part in "xy"] if is_nested else [row["id"]]

    rows = [row for each in files.values() for row in each]
    for name, each in files.items():
        world.write(f"in/{name}.jsonl", each)
    for _ in range(10):
        world.refused = set(chance.sample([name for row in rows for name in names_of(row)], chance.randint(0, 2)))
        what = chance.choice(["run", "redrive", "redrive", "clear", "clear", "restart"])
        stored = StoredRun.find(world.store, "test", "it")
        if what == "restart":
            for name, each in files.items():
                world.write(f"in/{name}.jsonl", each)
            world.accepted.clear()
        elif (read := stored and stored.outcome("read")) and not read.error and chance.random() < 0.5:
            # A row is mended only between whole readings, since a reader fails if its file changes beneath it.
            chance.choice(files["b"])["good"] = True
            world.write("in/b.jsonl", files["b"])
            if chance.random() < 0.4:
                (tmp_path / "in/a.jsonl").unlink(missing_ok=True)
        factor += what in ("redrive", "clear") and chance.random() < 0.3
        result = world.act(what, pipeline(), "it", lost=2)
        if (
            what == "restart"
            and result is None
            and (now := StoredRun.find(world.store, "test", "it"))
            and stored
            and now.manifest.nonce == stored.manifest.nonce
        ):
            shutil.rmtree(tmp_path / "work/runs")  # The restart was killed before it began, so it is finished by hand.
        world.assert_no_repeats()
        if result:
            done = [name for each in result["out"] for name in (each if is_nested else [each])]
            assert set(done) <= set(world.accepted), world.history
            assert (result["stats"]["unprocessed"], result["stats"]["total"]) == (0, 8), world.history
            assert what == "run" or result["factor"] == factor, world.history

    world.refused, config["max_failed_records"] = set(), -1
    result = world.act("redrive", pipeline(), "it", calm=True)
    good = [names_of(row) if is_nested else row["id"] for row in rows if row["good"]]
    assert result, world.history
    assert (result["out"], result["factor"]) == (good, factor), world.history
    world.assert_no_repeats()


@pytest.mark.parametrize("seed", SEEDS)
def test_runs_that_share_a_watermark(seed, tmp_path):
    world, rows, run_ids, numbers = World(tmp_path, seed), [], [], count(1)
    chance = world.chance
    new = stage("new", "filter", {"items": "{{stages.read.output}}", "condition": "item > run.watermark"})
    config = {"block_size": 1, "max_failed_records": chance.choice([0, -1]), **chance.choice([{}, {"key": "@"}])}
    pipeline = {
        "watermark": {"initial": 0, "next": "{{max(stages.new.output)}}"},
        "stages": [
            stage("read", "read_file", {"path": "rows.jsonl"}),
            new,
            *loop(python("call", lambda n: world.call(n) or n, **REPEATS), items="{{stages.new.output}}", **config),
        ],
    }
    for day in range(9):
        what = chance.choice(["new", "new", "new", "run", "redrive", "clear", "clean"]) if run_ids else "new"
        if what == "clean":
            world.clean(run_ids.pop(chance.randrange(len(run_ids))))
            continue
        if what == "new":
            rows += [next(numbers) for _ in range(chance.randint(0 if rows else 1, 3))]
            world.write(f"rows-{day}.jsonl", rows)
            run_ids.append(f"day-{day}")
        run_id = run_ids[-1] if what == "new" else chance.choice(run_ids)
        pipeline["stages"][0]["config"]["path"] = f"rows-{run_id.removeprefix('day-')}.jsonl"
        world.refused = set(chance.sample(rows, min(chance.randint(0, 2), len(rows))))
        result = world.act("run" if what == "new" else what, pipeline, run_id)
        assert set(result or ()) <= set(world.accepted), world.history
        assert set(range(1, read_watermark(world.store, "test", 0).value + 1)) <= set(world.accepted), world.history
        world.assert_no_repeats()

    world.refused = set()
    world.write(pipeline["stages"][0]["config"]["path"], rows)
    start = read_watermark(world.store, "test", 0).value
    assert world.act("run", pipeline, "last", calm=True) == rows[start:], world.history
    assert (read_watermark(world.store, "test", 0).value, set(world.accepted)) == (rows[-1], set(rows))
    world.assert_no_repeats()
