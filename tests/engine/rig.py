"""What the engine's tests share: a service that remembers its calls, stores that fail, and Airflow's part by hand."""

from airflow_batch.engine import steps
from airflow_batch.engine.run import Run
from airflow_batch.engine.stages.base import Capacity
from airflow_batch.engine.start import begin_redrive, start_run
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
