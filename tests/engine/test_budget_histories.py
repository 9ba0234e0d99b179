"""Random histories of a budget: tasks run side by side, are killed and retried, and the run is redriven."""

import os
import random

import pytest

from airflow_batch.store.base import LeaseTimes
from tests.engine.rig import Tasks, WatchedStore
from tests.support.running import loop, python, report

RECORDS, PER_TASK, MAX_PARALLEL, DEAREST = 24, 8, 4, 3
KILLED = 9


class History:
    """The model is the service's own bill, in a file that no kill can take anything from."""

    def __init__(self, seed, folder):
        self.chance, self.folder, self.kills = random.Random(seed), folder, 0
        self.counts_calls, self.parallel = seed % 2 == 0, seed % 4 < 2
        self.limit, self.calls_to_live = self.chance.randrange(1, 20), -1
        (folder / "bill").touch()
        self.tasks = Tasks(self.pipeline(), folder, {"items": [*range(RECORDS)]})

    def pipeline(self):
        budget = self.limit if self.counts_calls else {"limit": self.limit, "cost": "output.cost"}
        # Every fifth record is paid for twice.
        checks = {"expect": "record.value % 5 > 0 || attempt.number > 1", "retry": {"delay": 0}}
        pay = python("pay", lambda n: self.call(n), budget=budget, **checks)
        config = {"parallel": self.parallel, "max_parallel": MAX_PARALLEL, "items_per_task": PER_TASK, "block_size": 3}
        return {"stages": loop(pay, **config), "result": "{{ stages.each.output[*].n }}"}

    def call(self, n):
        cost = 1 if self.counts_calls else n % DEAREST + 1
        with (self.folder / "bill").open("a") as file:
            file.write(f"{cost}\n")
        self.calls_to_live -= 1
        if self.calls_to_live == 0:
            os._exit(KILLED)
        return {"n": n, "cost": cost}

    @property
    def billed(self):
        return sum(map(int, (self.folder / "bill").read_text().split()))

    def start(self, number, risk):
        """Runs a range in a process, which may die in a call or at any request to the store."""
        fate, moment = self.chance.random(), self.chance.randrange(1, 100)
        if pid := os.fork():
            return pid
        status = 1
        try:
            self.calls_to_live = moment % 8 + 1 if fate < risk / 2 else -1
            last = moment if risk / 2 <= fate < risk else -1
            store = WatchedStore(self.folder, lambda count, key: count == last and os._exit(KILLED))
            store.lease_times = LeaseTimes(beat=0.01, term=0.1, silence=0.15 if self.kills or risk else 60)
            self.tasks.range(number, store=store)
            status = 0
        finally:
            os._exit(status)

    def generation(self, risk):
        waiting = [*range(len(self.tasks.split().ranges))]
        while waiting:
            running = {number: self.start(number, risk) for number in waiting[: 2 if self.parallel else 1]}
            for number, pid in running.items():
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                assert status in (0, KILLED)
                self.kills += status == KILLED
                if status == 0:
                    waiting.remove(number)
            self.check_limit()
        return self.tasks.collect()

    def check_limit(self):
        """A cost is passed only by calls in flight: at the end, and at each kill."""
        in_flight = 0 if self.counts_calls else DEAREST * (MAX_PARALLEL if self.parallel else 1)
        assert self.billed <= self.limit + in_flight * (1 + self.kills)

    def raise_limit(self, more):
        self.limit += more
        self.tasks.edit(self.pipeline())
        self.tasks.clear()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_a_budget_holds_under_kills_and_redrives(seed, tmp_path):
    history = History(seed, tmp_path)
    risk = 0 if seed % 5 == 4 else 0.5
    for more in (history.chance.choice([0, 5]), history.chance.randrange(10), 10_000):
        outcome = history.generation(risk)
        spent = report(tmp_path)["stats"]["spent"]["pay"]
        if history.counts_calls:
            assert spent >= history.billed
        if not history.kills:
            assert spent == history.billed
        if outcome.error:
            assert "has spent its budget" in outcome.error
            assert risk or spent >= history.limit
        history.raise_limit(more)
    assert history.generation(0).error is None
    assert history.tasks.finish() == [*range(RECORDS)]
