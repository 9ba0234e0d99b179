"""Sources of messages, through a component of a user's own: which messages are done, and random histories."""

import json
import os
import sqlite3
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from airflow_batch.components import Message, MessageSource, registry
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError
from tests.engine.rig import Killed, World
from tests.support.running import lay_out, loop, python, redrive, run, stage, transform

MESSAGES, BODIES = "{{stages.take.output}}", "{{stages.take.output[*].body}}"
TAKE = stage("take", "mailbox")
LENIENT = {"max_failed_records": -1, "fail_if_all_fail": False}


class Box:
    def __init__(self):
        self.bodies, self.held, self.deliveries, self.trouble = {}, set(), Counter(), lambda: None

    def send(self, *bodies):
        for body in bodies:
            self.deliveries[name := f"m{len(self.deliveries)}"], self.bodies[name] = 0, body

    @property
    def left(self):
        return list(self.bodies.values())


@pytest.fixture
def box(monkeypatch):
    box = Box()

    class Mailbox(MessageSource):
        """Reads the test's box."""

        most: int = 100

        def resource(self):
            return "box"

        def receive(self, consumer):
            for name in [each for each in box.bodies if each not in box.held][: self.most]:
                box.held.add(name)
                box.deliveries[name] += 1
                yield Message(name, box.bodies[name], {"deliveries": box.deliveries[name]})

        def acknowledge(self, done, returned, consumer):
            for each in done:
                box.trouble()
                box.bodies.pop(each.id, None)
            box.held -= {each.id for each in returned}

    monkeypatch.setattr(registry, "_entry_points", lambda: {"mailbox": SimpleNamespace(load=lambda: Mailbox)})
    return box


def refusing(*refused, name="call", calls=None):
    def call(item):
        if (body := item["body"] if isinstance(item, dict) else item) in refused:
            raise ValueError("refused")
        if calls is not None:
            calls.append(body)
        return body

    return python(name, call)


@pytest.mark.parametrize(
    ("between", "items", "left"),
    [
        ([], MESSAGES, [3]),
        ([], BODIES, [3]),
        ([], "{{stages.take.output[?body > `1`]}}", [3]),
        ([stage("top", "sort", {"items": MESSAGES, "by": [{"desc": "body"}]})], "{{stages.top.output[*].body}}", [3]),
        (loop(refusing(1, name="vet"), id="first", items=MESSAGES, **LENIENT), "{{stages.first.output}}", [1, 3]),
        ([], "{{stages.take.output[?body > `1`].body}}", [1, 2, 3, 4]),
        ([], "{{reverse(stages.take.output[*].body)}}", [1, 2, 3, 4]),
        ([], [3], []),
    ],
)
def test_a_failure_is_traced_to_its_message_or_holds_back_all(between, items, left, box, tmp_path):
    box.send(1, 2, 3, 4)
    run({"stages": [TAKE, *between, *loop(refusing(3), items=items, **LENIENT)], "result": 1}, tmp_path)
    assert (box.left, box.held & box.bodies.keys()) == (left, set())


@pytest.mark.parametrize(
    ("failing", "config", "fails"),
    [(1, {}, False), (2, {}, False), (3, {}, True), (1, {"fail_if_all_fail": True}, True)],
)
def test_a_few_messages_that_all_fail_go_back_without_failing_the_run(failing, config, fails, box, tmp_path):
    box.send(1, *[3] * failing)
    each = loop(refusing(3), items="{{stages.take.output[?body > `1`]}}", break_on_error=False, **config)
    with pytest.raises(BatchError, match="fail_if_all_fail") if fails else nullcontext():
        run({"stages": [TAKE, *each], "result": 1}, tmp_path)
    assert (box.left, box.held & box.bodies.keys()) == ([1] * fails + [3] * failing, set())


def test_a_failure_in_a_nested_loop_or_a_table_is_traced(box, tmp_path):
    box.send({"id": 1, "parts": [1, 2]}, {"id": 2, "parts": [3]}, {"id": -3, "parts": []})
    sqlite3.connect(tmp_path / "shop.db").execute("CREATE TABLE rows (id INTEGER CHECK (id > 0))").connection.close()
    inner, call = loop(refusing(3), id="inner", items="{{context.item.body.parts}}", **LENIENT)
    rows = {"sqlite": "shop.db", "table": "rows", "data": "{{stages.take.output[*].{id: body.id} }}"}
    load = stage("load", "write_table", rows | {"max_failed_records": 1})

    run({"stages": [TAKE, *loop(inner, items=MESSAGES), call, load], "result": 1}, tmp_path)

    assert [each["id"] for each in box.left] == [2, -3]


@pytest.mark.parametrize("items", [MESSAGES, BODIES])
def test_a_failed_run_gives_all_back_and_its_successes_stand(items, box, tmp_path):
    box.send(1, 1, 2)
    calls = []
    with pytest.raises(BatchError, match="refused"):
        run({"stages": [TAKE, *loop(refusing(2, calls=calls), items=items)]}, tmp_path, run_id="first")
    assert (box.left, box.held) == ([1, 1, 2], set())

    box.send(1)
    healthy = {"stages": [TAKE, *loop(refusing(calls=calls), items=items)]}
    assert run(healthy, tmp_path, run_id="second") == [1, 1, 2, 1]
    box.send(1)
    run(healthy, tmp_path, run_id="third")

    assert (calls, box.left) == ([1, 1, 2, 1, 1], [])
    with pytest.raises(BatchError, match=r"(?i)run 'third' .* next run"):
        redrive(healthy, tmp_path, run_id="first")


def test_a_new_message_is_not_taken_for_a_vanished_one_with_its_body(box, tmp_path):
    box.send(1, 2)
    calls = []
    with pytest.raises(BatchError, match="refused"):
        run({"stages": [TAKE, *loop(refusing(2, calls=calls), items=BODIES)]}, tmp_path, run_id="first")
    box.bodies.clear()
    box.send(1)
    run({"stages": [TAKE, *loop(refusing(calls=calls), items=BODIES)]}, tmp_path, run_id="second")
    assert calls == [1, 1]


def test_a_message_that_fails_in_a_later_loop_keeps_its_success_in_the_first(box, tmp_path):
    box.send(1, 2)
    calls = []
    for run_id, refused in (("first", 2), ("second", None)):
        later = loop(refusing(refused, name="later"), id="next", items="{{stages.each.output}}", **LENIENT)
        run({"stages": [TAKE, *loop(refusing(calls=calls), items=MESSAGES), *later]}, tmp_path, run_id=run_id)
    assert (calls, box.left) == ([1, 2], [])


def test_a_source_that_is_down_at_the_end_fails_the_run_and_is_told_by_the_next(box, tmp_path):
    box.send(1)
    box.trouble, pipeline = lambda: 1 / 0, {"stages": [TAKE]}
    with pytest.raises(BatchError, match="could not let go of what run 'first' has read"):
        run(pipeline, tmp_path, run_id="first")
    box.trouble = lambda: None
    assert (run(pipeline, tmp_path, run_id="second"), box.left) == ([], [])


def test_a_batch_is_never_the_whole_truth(box, tmp_path):
    load = stage("load", "write_table", {"sqlite": "shop.db", "table": "rows", "mode": "replace", "data": BODIES})
    with pytest.raises(InvalidPipelineError, match="holds only one batch"):
        lay_out({"stages": [TAKE, load, transform("last", "`1`")]}, tmp_path)


QUICK, ALL = 2, 24
SEEDS = [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.slow) for seed in range(ALL)]
if chosen := os.environ.get("HISTORIES"):
    SEEDS = range(*map(int, chosen.split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_in_any_history_no_input_is_lost_and_no_success_runs_again(seed, box, tmp_path):
    """Runs are killed at any write, and while they acknowledge. They are resumed, redriven, cleared and cleaned."""
    world, is_inbox, sent = World(tmp_path, seed), seed % 2, []
    chance = world.chance
    config = {"block_size": 1, "fail_if_all_fail": False, **chance.choice([{}, {"items_per_task": 2}])}
    # An inbox lets go of a file whose records have failed, so its loop tolerates none.
    config["max_failed_records"] = 0 if is_inbox else chance.choice([0, -1])
    inbox = {"path": "in/*.jsonl", "missing_ok": True, "archive": "done", "quarantine": "bad"}
    take = stage("take", "read_file", inbox) if is_inbox else stage("take", "mailbox", {"most": chance.choice([3, 99])})
    send = python("send", lambda item: world.call(item["body"]))
    pipeline = {"stages": [take, *loop(send, items=MESSAGES, outage_timeout=0, **config)], "result": True}

    def trouble():
        if chance.random() < 0.1:
            raise Killed

    box.trouble = trouble
    for step in range(7):
        sent += (names := [f"{step}{letter}" for letter in "ab"])
        world.write(f"in/{step}.jsonl", [{"body": each} for each in names]) if is_inbox else box.send(*names)
        world.refused = {each for each in sent if chance.random() < 0.1}
        what = chance.choice(["new", "new", "new", "run", "redrive", "clear", "clean"])
        run_id = f"run-{step if what == 'new' else chance.randint(max(step - 2, 0), step)}"
        world.clean(run_id) if what == "clean" else world.act(what.replace("new", "run"), pipeline, run_id)

    world.refused, box.trouble = set(), lambda: None
    for step in range(1 if is_inbox else 6):
        box.held.clear()  # The holds have ended.
        assert world.act("run", pipeline, f"last-{step}", calm=True), world.history
    assert (set(world.accepted), box.left) == (set(sent), []), world.history
    world.assert_no_repeats()
    archived = [json.loads(line)["body"] for path in tmp_path.glob("done/*") for line in path.read_text().splitlines()]
    assert (sorted(archived), list(tmp_path.glob("in/*"))) == (sent * is_inbox, [])
