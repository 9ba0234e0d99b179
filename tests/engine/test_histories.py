"""Random histories of runs, kills, outages, edits, clears, redrives and restarts, held to a plain model.

The promises: a green run's result is that of a clean run; no committed success is called again short of a restart;
the watermark never passes undone work; and a memory leaves its destination equal to the latest snapshot.
"""

import json
import random
import shutil
import threading
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from airflow_batch.engine import steps
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.catch_up import catch_up
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.start import begin_redrive
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.watermarks import read_watermark
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from tests.engine.rig import Killed, Tasks, WatchedStore
from tests.support.running import lay_out, loop, plain, python, stage, transform

QUICK, ALL = 3, 25
HARD = (34, 51, 64, 67, 101, 120, 138, 163, 211)
"""Seeds whose histories are rare, such as an old run that moves the watermark partway."""
SEEDS = [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(ALL), *HARD)]
REPEATS = {"retry": {"attempts": 2, "delay": 0, "on": ["ConnectionError"]}}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    for name, seconds in [("FIRST_PROBE", 0.001), ("LONGEST_PROBE", 0.002), ("_POLL", 0.001)]:
        monkeypatch.setattr(f"airflow_batch.engine.calls.outages.{name}_SECONDS", seconds)


class World:
    """The service, the files and the work store. Each record is its own batch, so a kill loses one call at most."""

    def __init__(self, folder, seed):
        self.folder, self.chance, self.history = folder, random.Random(seed), []
        self.store = open_store(str(folder / "work"), create=True)
        self.refused, self.down, self.accepted = set(), 0, []
        self.in_doubt = Counter()
        """The calls whose success a kill may have kept from being committed."""
        self._lock, self._is_dead = threading.Lock(), False

    def call(self, name):
        with self._lock:
            if self._is_dead:
                raise Killed
            if self.down:
                self.down -= 1
                raise ConnectionError("down")
            if name in self.refused:
                raise ValueError("refused")
            self.accepted.append(name)

    def write(self, name, rows):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def act(self, what, pipeline, run_id, *, calm=False, lost=1):
        """The run's result if it is green, and otherwise None. Unless it is `calm`, anything may go wrong."""
        mishap = None if calm else self.chance.choice([None, None, "kill", "kill", "outage"])
        kill_at = self.chance.randint(5, 220) if mishap == "kill" else None
        self.down, before = self.chance.randint(1, 12) if mishap == "outage" else 0, len(self.accepted)
        self.history.append((what, run_id, mishap, kill_at, sorted(self.refused)))

        def watch(number, key):
            if kill_at and number >= kill_at:
                self._is_dead = True
                raise Killed

        store, loaded = WatchedStore(self.folder, watch), lay_out(pipeline, self.folder)
        try:
            result = getattr(self, f"_{what}")(store, loaded, run_id)
            kill_at = None
            return plain(result)
        except Killed:
            self.in_doubt.update(self.accepted[before:][-lost:])
        except BatchError as error:
            self.history.append(str(error))
        finally:
            self._is_dead = False
        return None

    def _run(self, store, pipeline, run_id):
        return LocalRunner(open_run(store, pipeline, run_id, None)).finish()

    def _restart(self, store, pipeline, run_id):
        return LocalRunner(open_run(store, pipeline, run_id, None, restart=True)).finish()

    def _redrive(self, store, pipeline, run_id):
        if stored := StoredRun.find(store, pipeline.name, run_id):
            return LocalRunner(redriven(stored, pipeline)).finish()
        return self._run(store, pipeline, run_id)

    def _clear(self, store, pipeline, run_id):
        """Some of the loop's tasks and `result`, as Airflow would run them."""
        stored = StoredRun.find(store, pipeline.name, run_id)
        if stored is None or not store.names(f"{stored.stage_folder('each')}/plans"):
            return self._redrive(store, pipeline, run_id)
        run = Run.resume(begin_redrive(stored, pipeline, stored.manifest.generation + 1), pipeline)
        each, tasks = run.stage("each"), self.chance.choice(["split range collect", "range collect", "collect", ""])
        self.history.append(tasks)
        catch_up(run, run.pipeline.upstream(each), LocalRunner(run).run_stage)
        with suppress(BatchError):
            if "split" in tasks:
                steps.split(run, each, Tasks.capacity)
            if "range" in tasks and steps.runner_of(run, each).latest_plan():
                steps.run_range(run, each, 0, Tasks.capacity)
            if "collect" in tasks and steps.runner_of(run, each).latest_plan():
                steps.collect(run, each, Tasks.capacity)
        catch_up(run, list(run.pipeline.stages.values()), LocalRunner(run).run_stage)
        return steps.finish(run)

    def assert_no_repeats(self):
        repeats = {name: calls for name, calls in Counter(self.accepted).items() if calls > 1 + self.in_doubt[name]}
        assert not repeats, self.history

    def clean(self, run_id):
        self.history.append(("clean", run_id))
        if stored := StoredRun.find(self.store, "test", run_id):
            remove(stored)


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


@pytest.mark.parametrize("seed", SEEDS)
def test_runs_that_share_a_memory(seed, tmp_path):
    world, versions = World(tmp_path, seed), count(1)
    chance, snapshot, run_ids, reported = world.chance, {"fixed": 0}, [], set()
    sent, later_fails = {}, False
    """For each key, the latest version that was sent, and whether that was its removal."""

    def send(row, change):
        world.call(name := f"{'remove' if change == 'removed' else 'put'} {row['id']} {row['version']}")
        latest = sent.get(row["id"], (0,))[0]
        # A removal has the item as the memory last saw it, which is not one whose commit a kill has prevented.
        is_unknown = change == "removed" and world.in_doubt[f"put {row['id']} {latest}"]
        assert row["version"] >= latest or is_unknown, world.history
        sent[row["id"]] = (row["version"], change == "removed")
        return name

    def report(names):
        if later_fails:
            raise ValueError("the later stage fails")
        reported.update(names)

    call = python("call", send, {"args": {"row": "{{record.value}}", "change": "{{record.change}}"}}, **REPEATS)
    config = {"key": "id", "remember": {"removals": True, "max_removed_percent": 100}, "block_size": 1}
    config |= chance.choice([{}, {"parallel": True, "ordered_by": "version % 2"}])
    each = loop(
        call,
        transform("same", "@"),
        items="{{stages.read.output}}",
        max_failed_records=chance.choice([0, -1]),
        **config,
    )
    pipeline = {
        "stages": [
            stage("read", "read_file", {"path": ""}),
            *each,
            python("report", report, {"data": "{{stages.each.output}}"}),
        ],
        "result": True,
    }

    def act(what, run_id, **options):
        pipeline["stages"][0]["config"]["path"] = f"{run_id}.jsonl"
        return world.act(what, pipeline, run_id, **options)

    def next_day(run_id):
        world.write(f"{run_id}.jsonl", [{"id": name, "version": version} for name, version in snapshot.items()])
        run_ids.append(run_id)
        # A run that is killed before it has started would start anew, as the latest, with its old snapshot.
        pipeline["stages"][0]["config"]["path"] = f"{run_id}.jsonl"
        open_run(world.store, lay_out(pipeline, tmp_path), run_id, None)

    for day in range(8):
        what = chance.choice(["new", "new", "new", "run", "redrive", "clear", "clean"]) if run_ids else "new"
        if what == "clean":
            world.clean(run_ids.pop(chance.randrange(len(run_ids))))
            continue
        if what == "new":
            for name in chance.sample("abcde", 3):
                snapshot[name] = next(versions)
                if chance.random() < 0.3:
                    del snapshot[name]
            next_day(f"day-{day}")
        world.refused = {f"put {name} {version}" for name, version in snapshot.items() if chance.random() < 0.2}
        later_fails = chance.random() < 0.25
        act("run" if what == "new" else what, run_ids[-1] if what == "new" else chance.choice(run_ids))
        world.assert_no_repeats()

    world.refused, later_fails = set(), False
    next_day("last")
    assert act("run", "last", calm=True), world.history
    world.assert_no_repeats()
    # A call that a kill kept from being committed is one that the memory cannot know of.
    doubtful = {name.split()[1] for name in world.in_doubt}
    held = {name: version for name, (version, is_removed) in sent.items() if not is_removed and name not in doubtful}
    assert held == {name: version for name, version in snapshot.items() if name not in doubtful}, world.history
    assert {f"put {name} {version}" for name, version in snapshot.items()} <= reported, world.history
    calls = len(world.accepted)
    next_day("once more")
    assert (act("run", "once more", calm=True), len(world.accepted)) == (True, calls)
