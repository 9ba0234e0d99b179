"""What the engine's tests share: a service that remembers its calls, stores that fail, and Airflow's part by hand."""

import json
import random
import threading
from collections import Counter
from contextlib import suppress

from airflow_batch.engine import steps
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.catch_up import catch_up
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.stages.base import Capacity
from airflow_batch.engine.start import begin_redrive, start_run
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from airflow_batch.store.local import LocalStore
from tests.support.running import RUN_ID, lay_out, plain, stored_run


def stats(succeeded=0, failed=0, filtered=0, unprocessed=0):
    counts = {"succeeded": succeeded, "failed": failed, "filtered": filtered, "unprocessed": unprocessed}
    return {"total": sum(counts.values()), **counts}


class Killed(BaseException):
    """Stands for the death of the process."""


class Service:
    """Returns what it is given, unless that is among those that it `refuses`."""

    def __init__(self, *refuses):
        self.refuses, self.calls = set(refuses), []

    def __call__(self, value):
        self.calls.append(value)
        if value in self.refuses:
            raise ValueError(f"refused {value}")
        return value

    def mend(self):
        self.refuses, self.calls = set(), []


class WatchedStore(LocalStore):
    """Calls `before` with the number and the key of each operation, ahead of it."""

    def __init__(self, folder, before):
        super().__init__(open_store(str(folder / "work"), create=True).location)
        self.operations, self._before = 0, before

    def watched(self, key, operation):
        def call(*arguments, **keywords):
            self.operations += 1
            self._before(self.operations, key)
            return operation(*arguments, **keywords)

        return call

    def create(self, key, *, durable=False):
        pending = self.watched(key, super().create)(key)
        pending.publish, pending.discard = self.watched(key, pending.publish), self.watched(key, pending.discard)
        return pending

    def open(self, key):
        return self.watched(key, super().open)(key)

    def names(self, folder):
        return self.watched(folder, super().names)(folder)

    def sizes(self, folder):
        return self.watched(folder, super().sizes)(folder)

    def delete(self, key):
        self.watched(key, super().delete)(key)


def dying_store(folder, at):
    """From operation `at` on, nothing reaches the store, not even the cleaning up."""

    def before(number, key):
        if number >= at:
            raise Killed

    return WatchedStore(folder, before)


class Tasks:
    """A run whose steps are called one by one, each with no memory of the others, as Airflow's tasks are."""

    capacity = Capacity(ranges=2, at_once=2, shows_items=True)

    def __init__(self, pipeline, folder, input=None, files=None, **schedule):
        self.folder, self.pipeline = folder, lay_out(pipeline, folder, files)
        store = open_store(str(folder / "work"), create=True)
        start_run(store, self.pipeline.name, RUN_ID, self.pipeline, input or {}, **schedule)

    def run(self, store=None):
        stored = stored_run(self.folder)
        run = Run.resume(stored, self.pipeline)
        return Run(store or stored.store, run.manifest, run.pipeline)

    def edit(self, pipeline):
        self.pipeline = lay_out(pipeline, self.folder)

    def clear(self):
        stored = stored_run(self.folder)
        begin_redrive(stored, self.pipeline, stored.manifest.generation + 1)

    def single(self, stage_id):
        return steps.run_stage(run := self.run(), run.stage(stage_id))

    def split(self, stage_id="each"):
        return steps.split(run := self.run(), run.stage(stage_id), self.capacity)

    def range(self, number, stage_id="each", store=None):
        return steps.run_range(run := self.run(store), run.stage(stage_id), number, self.capacity)

    def collect(self, stage_id="each"):
        return steps.collect(run := self.run(), run.stage(stage_id), self.capacity)

    def whole(self, stage_id="each"):
        for number in range(len(self.split(stage_id).ranges)):
            self.range(number, stage_id)
        return self.collect(stage_id)

    def finish(self):
        return plain(steps.finish(self.run()))


class World:
    """The service, the files and the work store. Each record is its own batch, so a kill loses one call at most."""

    def __init__(self, folder, seed):
        self.folder, self.chance, self.history = folder, random.Random(seed), []
        self.store = open_store(str(folder / "work"), create=True)
        self.refused, self.down, self.accepted = set(), 0, []
        self.in_doubt = Counter()
        """The calls whose success a kill may have kept from being committed."""
        self._lock, self._is_dead, self.was_killed = threading.Lock(), False, False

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
            self.was_killed, self._is_dead = self._is_dead, False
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
