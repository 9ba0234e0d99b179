"""Random histories of runs that share state, with their destination as the oracle.

A history has runs, failures before and after an effect, kills, values that change back, edits, changed Variables,
expiry, `forget`, cleaning, old redrives, restarts and backfills. The promises:

- After a last healthy run, the destination equals the source.
- It is never given older content after newer.
- Nothing that is known to be there is sent again.

HISTORIES=FIRST:LAST in the environment runs those seeds instead.
"""

import os
import re
import time
from datetime import UTC, datetime, timedelta

import pytest

from airflow_batch.cli.upkeep import forget
from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.engine.state.manifest import Schedule, StoredRun
from airflow_batch.engine.variables import given_variables
from tests.engine.rig import Killed, World
from tests.support.running import loop, python, stage

QUICK, ALL = 6, 200
SEEDS = [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.slow) for seed in range(ALL)]
if chosen := os.environ.get("HISTORIES"):
    SEEDS = range(*map(int, chosen.split(":")))
KEYS = "abcd"


class Shop(World):
    """A source that changes from day to day, the runs that copy it, and the destination of each value of `var.shop`."""

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.kind = ("snapshot", "memory", "watermark")[seed % 3]
        self.source, self.days, self.run_ids = {}, [], []
        self.shop, self.rate, self.settings, self.hours_ahead = "test", 1, {}, 0
        self.held, self.written_on, self.known = {}, {}, {}
        """By shop and key: the value held, the day that it is from, and the value that is known to be there."""
        self.fails_early, self.fails_late, self.last_stage_fails, self.violations = set(), set(), False, []
        self.config = {"max_failed_records": self.chance.choice([0, -1]), "block_size": self.chance.choice([1, "auto"])}
        self.config |= self.chance.choice([{}, {"parallel": True}, {"items_per_task": 2}])

    def check(self, row):
        if row["id"] in self.fails_early:
            raise ValueError("refused before any effect")
        return row

    def send(self, row, change, shop, rate, date):
        if self._is_dead:
            raise Killed
        place, day, value = (shop, row["id"]), int(date[8:10]), None if change == "removed" else row["value"] * rate
        self.history.append(f"day {day} sends {place} = {value}")
        if day < self.written_on.get(place, 0):
            self.violations.append(f"{place} is given older content")
        if self.known.get(place, "unknown") == value:
            self.violations.append(f"{place} is known to be there")
        self.held[place], self.written_on[place], self.known[place] = value, day, value
        if row["id"] in self.fails_late:
            del self.known[place]
        return row

    def confirm(self, row):
        if row["id"] in self.fails_late:
            raise ValueError("refused after its effect")
        return row

    def report(self, rows):
        if self.last_stage_fails:
            raise ValueError("the last stage fails")

    def pipeline(self):
        change = "added" if self.kind == "watermark" else "{{record.change}}"
        args = {"row": "{{record.value}}", "change": change, "shop": "{{var.shop}}", "rate": self.rate}
        body = [
            python("check", self.check, effects=False),
            python("send", self.send, {"args": {**args, "date": "{{run.logical_date}}"}}),
            python("confirm", self.confirm, effects=False),
        ]
        read = stage("read", "read_file", {"path": "{{format_date(run.logical_date, '%d')}}.jsonl"})
        last = python("report", self.report, {"data": "{{stages.each.output}}"}, effects=False)
        config = {"key": "id", "fail_if_all_fail": False, **self.config}
        items = "{{stages.read.output[*].{id: id, value: value} }}"
        if self.kind != "watermark":
            remember = {"removals": self.kind == "snapshot", "max_removed_percent": 100, "for": "1h", **self.settings}
            return {"stages": [read, *loop(*body, items=items, remember=remember, **config), last], "result": True}
        new = stage("new", "filter", {"items": "{{stages.read.output}}", "condition": "item.day > run.watermark"})
        return {
            "watermark": {"initial": 0, "next": "{{max(stages.new.output[*].day)}}", "scope": "{{var.shop}}"},
            "stages": [read, new, *loop(*body, items=items.replace("read", "new"), **config), last],
            "result": True,
        }

    def next_day(self):
        """Values are few, so they often change back."""
        day = len(self.days) + 1
        for key in self.chance.sample(KEYS, 3):
            self.source[key] = {"id": key, "value": self.chance.choice([1, 1, 1.0, 2, 3]), "day": day}
            if self.chance.random() < 0.25:
                del self.source[key]
        self.days.append(rows := list(self.source.values()))
        self.write(f"{day:02}.jsonl", rows)
        return day

    def go(self, what, day, *, calm=False):
        chance, run_id = self.chance, f"day-{day}"
        self.fails_early, self.fails_late = ({key for key in KEYS if not calm and chance.random() < 0.15} for _ in "12")
        self.last_stage_fails = not calm and chance.random() < 0.15
        if what == "restart":
            self.known.clear()
        self.history.append(f"{self.shop} {self.days[day - 1]} {self.fails_early} {self.fails_late}")
        stored = StoredRun.find(self.store, "test", run_id)
        shop, before = (
            stored.manifest.variables["shop"] if stored and what != "restart" else self.shop,
            len(self.history),
        )
        with given_variables({"shop": self.shop}):
            result = self.act(what, self.pipeline(), run_id, calm=calm)
        if result is None and not self.was_killed:
            reasons = "refused|last stage fails|differs in|is newer than"
            reasons += "|has not finished" if what == "clear" else ""  # It may leave out a task that never ran.
            assert re.search(reasons, self.history[-1]), self.story
        if self.was_killed:  # Of the keys that the run was to change, any may have been sent.
            wanted = {row["id"]: row["value"] * self.rate for row in self.days[day - 1]}
            for key in KEYS:
                sent = any(f"sends {(shop, key)}" in str(line) for line in self.history[before:])
                if sent or self.kind == "watermark" or self.known.get((shop, key)) != wanted.get(key):
                    self.known.pop((shop, key), None)
        if result and self.kind == "watermark":  # A row that comes again after a move has been updated.
            self.known = self.known if self.fails_early | self.fails_late and self.is_held_back(run_id) else {}
        assert not self.violations, self.story
        return result

    @property
    def story(self):
        return "\n".join(map(str, self.history))

    def is_held_back(self, run_id):
        """A restart's failures hold nothing back if the run has moved the watermark past its rows before."""
        note = StoredRun.find(self.store, "test", run_id).end().watermark
        stays_at = re.search(r"at (\d+), as records have failed", note)
        return stays_at is not None and int(stays_at[1]) < max(row["day"] for row in self.days[int(run_id[4:]) - 1])

    def _run(self, store, pipeline, run_id, restart=False):
        start = datetime(2026, 1, int(run_id[4:]), tzinfo=UTC)
        times = [each.isoformat().replace("+00:00", "Z") for each in (start, start, start + timedelta(days=1))]
        schedule = Schedule(*times, is_backfill=start.day < len(self.days) and self.chance.random() < 0.5)
        return LocalRunner(open_run(store, pipeline, run_id, None, restart=restart, schedule=schedule)).finish()

    def _restart(self, store, pipeline, run_id):
        return self._run(store, pipeline, run_id, restart=True)

    def change(self, what):
        """After an edit or a new value, the user runs the pipeline, and answers only if that is refused."""
        self.history.append(what)
        if what == "expire":
            self.hours_ahead += 2
        elif what == "forget" and self.kind != "watermark":
            forget(self.folder / "test.pipeline.json", work_dir=str(self.folder / "work"))
        elif what == "edit" and self.kind != "watermark":
            self.rate += 10
        elif what == "variable" and "on_change" not in self.settings:
            self.shop = "live" if self.shop == "test" else "test"
        if what != "variable":
            self.known.clear()
        if what in ("edit", "variable") and not self.go("run", self.next_day(), calm=True):
            assert "differs in" in self.history[-1], self.story
            self.settings |= {"on_change": "redo"} if what == "edit" else {}
            self.settings |= {"scope": "{{var.shop}}"}
            assert self.go("run", self.next_day(), calm=True) or "the stage 'send'" in self.history[-1], self.story
        self.settings |= {"scope": "{{var.shop}}"} if what == "variable" else {}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_destination_follows_the_source(seed, tmp_path, monkeypatch):
    shop = Shop(tmp_path, seed)
    chance, clock = shop.chance, time.time
    monkeypatch.setattr("time.time", lambda: clock() + 3600 * shop.hours_ahead)
    shop.go("run", shop.next_day())
    for _ in range(5):
        what = chance.choice(["new"] * 5 + ["late", "run", "redrive", "redrive", "clear", "restart", "clean", "change"])
        some_day = chance.choice([len(shop.days), chance.randint(1, len(shop.days))])
        if what == "new":
            shop.go("run", shop.next_day())
        elif what == "late":
            missed = shop.next_day()
            shop.go("run", shop.next_day())
            shop.go("run", missed)
        elif what == "clean":
            shop.clean(f"day-{some_day}")
        elif what == "change":
            shop.change(chance.choice(["expire", "forget", "edit", "variable"]))
        else:
            shop.go(what, some_day)

    if shop.rate > 1:
        shop.settings["on_change"] = "redo"
    assert shop.go("run", shop.next_day(), calm=True), shop.story
    held = {key: value for (name, key), value in shop.held.items() if name == shop.shop and value is not None}
    held = held if shop.kind == "snapshot" else {key: held.get(key) for key in shop.source}
    assert held == {key: row["value"] * shop.rate for key, row in shop.source.items()}, shop.story
