import copy
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from pydantic import BaseModel

from airflow_batch.errors import BatchError
from tests.support.running import loop, python, report, run, stage

HOOKS = ("prepare", "on_success", "on_failure", "on_batch_pause", "on_batch_end", "clean")


def recording(name, events, is_async=False, fails_in=None):
    def method(event):
        def call(self, *values):
            events.append(" ".join([name, event, *map(str, values)]))
            if event == fails_in or (event == "process" and values == (0,)):
                raise ValueError("no")
            return values[0] if values else None

        async def call_async(self, *values):
            return call(self, *values)

        return call_async if is_async else call

    return python(name, type(name, (), {event: method(event) for event in ("process", *HOOKS)}))


def failure_of(function, folder, item=1):
    with pytest.raises(BatchError, match="1 of 1 records failed"):
        run({"stages": loop(python("call", function))}, folder, {"items": [item]})
    return report(folder)["failures"][0]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_hooks_and_their_order(is_async, tmp_path):
    events = []
    stages = loop(recording("a", events, is_async), recording("b", events), block_size=1, max_failed_records=1)
    assert run({"stages": stages}, tmp_path, {"items": [1, 0]}) == [1]
    assert events == [
        *("a prepare", "b prepare"),
        *("a process 1", "a on_success 1 1", "b process 1", "b on_success 1 1"),
        *("b on_batch_pause", "a on_batch_pause"),
        *("a process 0", "a on_failure 0 no"),
        *("b on_batch_end", "a on_batch_end", "b clean", "a clean"),
    ]


@pytest.mark.parametrize("hook", ["prepare", "on_batch_end"])
def test_a_hook_that_fails_fails_the_loop_and_clean_still_runs(hook, tmp_path):
    events = []
    with pytest.raises(BatchError, match=f"In {hook} of stage 'b'"):
        run({"stages": loop(recording("a", events), recording("b", events, fails_in=hook))}, tmp_path, {"items": [1]})
    assert events[-2:] == ["b clean", "a clean"]
    assert report(tmp_path)["output"] == []


def test_a_class_is_built_once_per_task_with_its_init(tmp_path):
    class Counter:
        def __init__(self, start):
            self.count = start

        def process(self, item):
            self.count += 1
            return self.count

    stages = loop(python("call", Counter, {"init": {"start": "{{input.start}}"}}), items=[0] * 4, items_per_task=3)
    assert run({"stages": stages}, tmp_path, {"start": 10}) == [11, 12, 13, 11]


@pytest.mark.parametrize("count", [0, 3, 30_000])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_streams_into_a_list(count, is_async, tmp_path):
    async def numbers_async():
        for n in range(count):
            yield n

    call = python("call", numbers_async if is_async else lambda: (n for n in range(count)))
    assert run({"stages": [call]}, tmp_path) == list(range(count))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [float("nan")]}, "NaN (at a[0])"),
        ({"day": date.min, "tags": {"a"}}, "type set (at tags)"),
        ({1: 2}, "the key 1"),
        (iter([float("inf")]), "inf"),
    ],
)
def test_what_json_cannot_hold_fails_the_record(value, words, tmp_path):
    assert words in failure_of(lambda item: value, tmp_path)["message"]


@pytest.mark.parametrize("is_async", [False, True])
def test_sys_exit_fails_the_record(is_async, tmp_path):
    async def leave(item):
        sys.exit(0)

    assert "sys.exit(0)" in failure_of(leave if is_async else lambda item: sys.exit(0), tmp_path)["message"]


def test_a_failure_has_the_item_as_it_came(tmp_path):
    assert failure_of(lambda item: item.pop() / 0, tmp_path, [1])["item"] == [1]


def test_changing_an_argument_or_an_earlier_result_changes_nothing_else(tmp_path):
    shared = {}

    def meddle(item, table):
        table.append(item)
        shared["size"], shared["item"] = len(table), item
        return shared

    call = python("call", meddle, {"args": {"item": "{{context.item}}", "table": "{{input.table}}"}})
    assert run({"stages": loop(call, items=[1, 2])}, tmp_path, {"table": []}) == [
        {"size": 1, "item": n} for n in (1, 2)
    ]


def test_a_large_argument_is_shared_and_cannot_be_changed(tmp_path):
    def meddle(item, table):
        (copy.deepcopy(table) if item else table)[0].clear()
        return len(table[0])

    call = python("call", meddle, {"args": {"item": "{{context.item}}", "table": "{{input.table}}"}})
    stages = loop(call, items=[1, 1, 1, 0, 1], max_failed_records=1)
    assert run({"stages": stages}, tmp_path, {"table": [{"a": 1}] * 5000}) == [1] * 4
    assert "read-only" in report(tmp_path)["failures"][0]["message"]


@pytest.mark.parametrize("module", ["helpers", "email"])
def test_each_folder_has_its_own_modules(module, tmp_path):
    for name in ("one", "two"):
        pipeline = {"stages": [stage("call", "python", {"callable": f"{module}:name"})]}
        assert run(pipeline, tmp_path / name, files={f"{module}.py": f"def name(): return {name!r}"}) == name


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [
        ("nowhere:f", "", "no module 'nowhere'"),
        ("code_a:tidi", "def tidy(): pass", "Did you mean 'tidy'"),
        ("code_b:f", "\nimport missing_library", r'(?s)missing_library.*code_b.py", line 2'),
        ("code_c:f", "def f():\n  {}['k']", r'(?s)KeyError.*code_c.py", line 2'),
        ("code_d:f", "raise SystemExit(3)", r"sys.exit\(3\)"),
        ("code_e:f", "f = 5", "neither a function nor a class"),
    ],
)
def test_a_mistake_in_the_code_is_placed(target, code, words, tmp_path):
    files = {f"{target.partition(':')[0]}.py": code} if code else {}
    with pytest.raises(BatchError, match=words) as caught:
        run({"stages": [stage("call", "python", {"callable": target})]}, tmp_path, files=files)
    assert "airflow_batch" not in str(caught.value)


def test_dates_uuids_dataclasses_and_models_become_json(tmp_path):
    class Size(Enum):
        LARGE = "L"

    class Line(BaseModel):
        price: Decimal
        at: datetime

    @dataclass
    class Order:
        id: UUID
        size: Size
        lines: list[Line]
        times: tuple

    def orders():
        line = Line(price="1.50", at=datetime(2026, 1, 31, 8, tzinfo=UTC))
        yield Order(UUID(int=1), Size.LARGE, [line], (date(2026, 1, 31), time(8, 30), timedelta(hours=1)))

    assert run({"stages": [python("call", orders)]}, tmp_path) == [
        {
            "id": "00000000-0000-0000-0000-000000000001",
            "size": "L",
            "lines": [{"price": 1.5, "at": "2026-01-31T08:00:00+00:00"}],
            "times": ["2026-01-31", "08:30:00", "PT1H"],
        }
    ]


def test_a_method_may_have_a_hooks_name_and_a_misspelt_one_is_refused(tmp_path):
    class Names:
        def clean(self, name):
            return name.strip()

    assert run({"stages": loop(python("call", Names, {"method": "clean"}), items=[" a "])}, tmp_path) == ["a"]
    with pytest.raises(BatchError, match=r"has no method 'claen'\. Did you mean 'clean'"):
        run({"stages": loop(python("call", Names, {"method": "claen"}), items=[" a "])}, tmp_path)
