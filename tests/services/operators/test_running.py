"""What the `operator` stage does in the place of Airflow's task runner, with operators made for each case."""

import asyncio
import logging
import random
import threading
import time
from collections import Counter
from datetime import date, timedelta

import pytest
from airflow.sdk import BaseHook, BaseOperator, BaseSensorOperator, Connection, PokeReturnValue, get_current_context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.triggers.base import BaseTrigger, TaskSuccessEvent, TriggerEvent

from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError
from tests.support.operators import BASH, ITEM, SQL, TRIGGER, operator
from tests.support.running import handlers, loop, redrive, report, run, stage

RETRY = {"attempts": 3, "delay": 0}
TOLERANT = {"max_failed_percent": 100, "fail_if_all_fail": False}


def doing(function, base=BaseOperator, name="execute", **members):
    """An operator with one argument, `value`, whose method is `function(self, context)`."""

    def __init__(self, value=None, **keywords):
        base.__init__(self, **keywords)
        self.value = value

    return type(base)("Doing", (base,), {"__init__": __init__, name: function, **members})


def each(kind, folder, items, args=None, keys=None, **config):
    stages = loop(operator(kind, {"value": ITEM, **(args or {})}, **(keys or {})), **TOLERANT, **config)
    run({"stages": stages}, folder, {"items": items})
    return report(folder)


class Scripted(BaseTrigger):
    def __init__(self, script, events=None):
        super().__init__()
        self.script, self.events = script, [] if events is None else events

    def serialize(self):
        return "Scripted", {}

    async def run(self):
        if (event := await self.script()) is not None:
            yield event

    async def cleanup(self):
        self.events.append("cleanup")

    async def on_kill(self):
        self.events.append("trigger killed")


@pytest.mark.parametrize("seed", range(3))
def test_each_record_gets_its_own_outcome_whatever_the_others_do(seed, tmp_path):
    calls = Counter()

    def execute(self, context):
        number, fate = self.value
        calls[number] += 1
        get_current_context()["ti"].xcom_push("number", number)
        self.log.info("This is record %s.", number)
        if fate == "defers":
            self.defer(trigger=Scripted(lambda: asyncio.sleep(0.01, TriggerEvent(number))), method_name="resume")
        if fate in ("skips", "gives up", "fails", "exits"):
            kinds = {"skips": AirflowSkipException, "gives up": AirflowFailException, "exits": SystemExit}
            raise kinds.get(fate, ValueError)(fate)
        return context["ti"].xcom_pull(key="number")

    def resume(self, context, event):
        assert event == context["ti"].xcom_pull(task_ids=self.task_id, key="number")
        return event

    fates = random.Random(seed).choices(["returns", "defers", "skips", "gives up", "fails", "exits"], k=60)
    items = list(map(list, enumerate(fates)))
    ended = each(doing(execute, resume=resume), tmp_path, items, keys={"retry": RETRY}, parallel=True)
    assert ended["output"] == [number for number, fate in items if fate in ("returns", "defers")]
    assert ended["stats"]["filtered"] == fates.count("skips")
    types = {"gives up": "AirflowFailException", "fails": "ValueError", "exits": "BatchError"}
    assert [(one["index"], one["type"], one["log"]) for one in ended["failures"]] == [
        (number, types[fate], f"This is record {number}.") for number, fate in items if fate in types
    ]
    assert calls == {number: 3 if fate in ("fails", "exits") else 1 for number, fate in items}


def test_a_skip_outside_a_loop_is_null_and_a_bulk_stage_cannot_skip(tmp_path):
    def execute(self, context):
        if self.value != [1, 2]:
            raise AirflowSkipException
        return len(self.value)

    assert run({"stages": [operator(doing(execute))]}, tmp_path) is None
    ended = each(doing(execute), tmp_path, [1, 2, 3], {"value": "{{ records }}"}, {"bulk": {"size": 2}})
    assert ended["output"] == [1, 2]
    assert "cannot filter its records" in ended["failures"][0]["message"]


def test_a_record_keeps_its_task_id_through_a_redrive_and_shares_it_with_no_other(tmp_path):
    seen = []

    def execute(self, context):
        seen.append((self.value, context["ti"].task_id, context["ti"].id))
        if len(seen) == 2:
            raise ValueError("not yet")

    each(kind := doing(execute), tmp_path, ["a", "b"])
    redrive({"stages": loop(operator(kind, {"value": ITEM, "do_xcom_push": True}))}, tmp_path)
    assert [value for value, *_ in seen] == ["a", "b", "b"]
    assert seen[1] == seen[2]
    each(kind, tmp_path, ["a"])
    assert len({task_id for _, task_id, _ in seen}) == 3


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda context: context["outlet_events"], "context['outlet_events']"),
        (lambda context: context["ti"].xcom_pull(task_ids="extract"), "an XCom of 'extract'"),
        (lambda context: context["ti"].get_dr_count("other"), "ti.get_dr_count"),
    ],
)
def test_what_only_a_real_task_has_is_refused(use, named, tmp_path):
    with pytest.raises(BatchError) as caught:
        run({"stages": [operator(doing(lambda self, context: use(context)))]}, tmp_path)
    assert f"The operator asks for {named}" in str(caught.value)


def test_arguments_are_the_operators_own_and_have_the_types_that_it_declares(tmp_path):
    class Typed(BaseOperator):
        def __init__(self, wait: timedelta, minutes: timedelta | int, env: dict[str, str] | None, seen, **keywords):
            super().__init__(**keywords)
            self.given = [wait, minutes, env, seen]

        def execute(self, context):
            self.given[-1].append(date(2026, 1, 31))
            return self.given

    args = {"wait": "90s", "minutes": 2, "env": {"N": ITEM, "NONE": None}, "seen": []}
    assert run({"stages": loop(operator(Typed, args), items=[1, {"a": 2}])}, tmp_path) == [
        ["PT1M30S", 2, {"N": text}, ["2026-01-31"]] for text in ("1", '{"a":2}')
    ]


@pytest.mark.parametrize("mode", ["poke", "reschedule"])
def test_a_sensor_is_poked_until_it_is_done_or_has_timed_out(mode, tmp_path):
    pokes = Counter()

    def poke(self, context):
        pokes[self.value] += 1
        return PokeReturnValue(self.value == "comes" and pokes["comes"] == 3, "here")

    sensor, args = doing(poke, BaseSensorOperator, "poke"), {"mode": mode, "poke_interval": 0.01}
    assert each(sensor, tmp_path, ["comes"], args)["output"] == ["here"]
    args["timeout"] = 0
    [failure] = each(sensor, tmp_path, ["never"], args, {"retry": RETRY})["failures"]
    assert (failure["type"], pokes["never"]) == ("AirflowSensorTimeout", 1)
    assert each(sensor, tmp_path, ["never"], {**args, "soft_fail": True})["stats"]["filtered"] == 1


def test_each_way_in_which_a_deferral_ends(tmp_path):
    async def broken():
        raise ValueError("The trigger broke.")

    scripts = {
        "ends the task": lambda: asyncio.sleep(0, TaskSuccessEvent(xcoms={"return_value": 7})),
        "is silent": lambda: asyncio.sleep(0),
        "raises": broken,
        "is late": lambda: asyncio.sleep(60),
    }
    events = []

    def execute(self, context):
        patience = timedelta(seconds=0.05 if self.value == "is late" else 60)
        self.defer(trigger=Scripted(scripts[self.value], events), method_name="absent", timeout=patience)

    ended = each(doing(execute), tmp_path, list(scripts))
    assert ended["output"] == [7]
    assert [(one["type"], one["message"]) for one in ended["failures"]] == [
        ("TaskDeferralError", "The trigger has ended without an event."),
        ("TaskDeferralError", "ValueError('The trigger broke.')"),
        ("TaskDeferralTimeout", "Trigger timeout"),
    ]
    assert events == ["cleanup"] * 4


def test_a_timeout_kills_the_operator_or_its_trigger_and_ends_a_sensors_pokes(tmp_path):
    events, threads = [], []

    def poke(self, context):
        if self.value == "defers":
            self.defer(trigger=Scripted(lambda: asyncio.sleep(60), events), method_name="absent")
        threads.append(threading.current_thread())
        self.log.info("Poking.")

    sensor = doing(poke, BaseSensorOperator, "poke", on_kill=lambda self: events.append(f"{self.value} killed"))
    ended = each(sensor, tmp_path, ["pokes", "defers"], {"poke_interval": 0.02}, {"timeout": 0.4}, outage_timeout=0)
    assert [one["type"] for one in ended["failures"]] == ["TimeoutError"] * 2
    assert ended["failures"][0]["log"].startswith("Poking.")
    assert events == ["pokes killed", "trigger killed", "cleanup", "defers killed"]
    threads[0].join(30)
    assert not threads[0].is_alive()


def test_the_log_stays_short_and_a_failure_keeps_its_lines_without_secrets(tmp_path, caplog, connect):
    connect('{"conn_type": "http", "password": "sesame-4711"}')

    def execute(self, context):
        self.log.info("Logging in with %s.", BaseHook.get_connection("test").password)
        logging.getLogger("library").warning("It is deprecated.")
        for number in range(30):
            self.log.info("Line %d of %s.", number, self.value)
        self.log.info("Logging out with %s.", BaseHook.get_connection("test").password)
        return 1 // self.value

    with caplog.at_level(logging.INFO):
        [failure] = each(doing(execute), tmp_path, list(range(100)), parallel=True)["failures"]
    assert failure["log"].endswith("Line 29 of 0.\nLogging out with ***.")
    assert len(caplog.text.splitlines()) < 70
    assert "sesame" not in caplog.text
    assert caplog.text.count("It is deprecated.") == 1


def test_a_connection_is_fetched_once_and_again_after_a_while(tmp_path, connect, monkeypatch):
    connect("http://127.0.0.1")
    fetched, get = [], Connection.get
    monkeypatch.setattr(Connection, "get", lambda conn_id: fetched.append(conn_id) or get(conn_id))

    def execute(self, context):
        found = BaseHook.get_connection("test")
        host, found.host = found.host, "changed"
        return host

    assert each(doing(execute), tmp_path, list(range(30)), parallel=True)["output"] == ["127.0.0.1"] * 30
    assert fetched == ["test"]
    monkeypatch.setattr("airflow_batch.services.operators.hooks.RECHECK_SECONDS", -1)
    each(doing(execute), tmp_path, [1, 2])
    assert len(fetched) == 3


def test_each_thread_has_its_own_hook(tmp_path):
    class Cursor(BaseHook):
        def fetch(self, value):
            self.value = value
            time.sleep(0.002)
            return {self.value}

    handlers.cursor = Cursor
    call = stage("call", "python", {"callable": "tests.support.running:handlers.cursor", "method": "fetch"})
    assert run({"stages": loop(call, items=list(range(50)), parallel=True)}, tmp_path) == [[n] for n in range(50)]


STANDARD = "airflow.providers.standard"


@pytest.mark.parametrize(
    ("target", "args", "said"),
    [
        (BASH, {"bash_comand": "true"}, "args.bash_comand: BashOperator has no such argument. Did you mean 'bash_co"),
        (BASH, {}, "missing keyword argument 'bash_command'"),
        (BASH, {"bash_command": "true", "retries": 3}, "Use the stage's `retry`."),
        (SQL, {"sql": ["SELECT 1", f"SELECT {ITEM}"]}, "args.sql: This is run as code"),
        (SQL, {"sql": "{{ input.query }}"}, "Pass the value in `parameters`."),
        (SQL, {"sql": "report.sql"}, "Write the statement here"),
        (f"{STANDARD}.sensors.bash:BashSensor", {"bash_command": ITEM}, "Pass the value in `env`."),
        (SQL.replace("ExecuteQuery", "TableCheck"), {"table": ITEM, "checks": {}}, "args.table: This is run as code"),
        (f"{STANDARD}.sensors.time_delta:TimeDeltaSensor", {"delta": "soon"}, "args.delta: 'soon' is not a duration"),
        (f"{STANDARD}.sensors.time_delta:TimeDeltaSensor", {"delta": "200000000w"}, "args.delta: days="),
        (f"{STANDARD}.operators.latest_only:LatestOnlyOperator", {}, "it chooses which tasks of its DAG run"),
        (f"{STANDARD}.operators.hitl:HITLEntryOperator", {}, "one request to a person"),
        (f"{STANDARD}.hooks.subprocess:SubprocessHook", {}, "This is not an operator's class."),
        (f"{STANDARD}.operators.bash:BashOperater", {}, "Did you mean 'BashOperator'?"),
        ("airflow.providers.absent.operators:It", {}, "There is no module"),
        (f"{STANDARD}.operators.bash.BashOperator", {}, f'such as "{BASH}"'),
        (BASH, "{{ record.value }}", "Write each argument out"),
    ],
)
def test_a_mistake_is_an_invalid_pipeline(target, args, said, tmp_path):
    with pytest.raises(InvalidPipelineError) as caught:
        run({"stages": loop(operator(target, args), items=[1])}, tmp_path)
    assert said in str(caught.value)
    assert "line 1: stages[1].config." in str(caught.value)


def test_starting_dag_runs_needs_airflow(tmp_path):
    with pytest.raises(BatchError, match="TriggerDagRunOperator needs Airflow"):
        run({"stages": loop(operator(TRIGGER, {"trigger_dag_id": ITEM}), items=["child"])}, tmp_path)


def test_an_operator_sees_its_dag_and_the_runs_dates_without_joining_that_dag(tmp_path):
    def execute(self, context):
        ti = context["ti"]
        ti.xcom_push("offset", self.value)
        offset = ti.xcom_pull(key="offset", task_ids=self.task_id, dag_id=self.dag_id, map_indexes=ti.map_index)
        return [offset, context["run_id"], self.dag.task_ids, "ds" in context]

    assert each(doing(execute), tmp_path, [5])["output"] == [[5, "test", [], False]]
    assert (
        run({"stages": [operator(f"{STANDARD}.sensors.time:TimeSensor", {"target_time": "00:00"})]}, tmp_path) is None
    )


def test_an_operator_has_into_expect_a_budget_and_a_memory(tmp_path):
    calls = []

    def execute(self, context):
        calls.append(self.value)
        if self.value == 0:
            raise AirflowSkipException
        return self.value

    guarded = operator(doing(execute), {"value": "{{ context.item.n }}"}, into="got", expect="output < 3", budget=9)
    pipeline = {"stages": loop(guarded, key="n", remember=True, **TOLERANT)}
    items = {"items": [{"n": n} for n in range(4)]}
    assert run(pipeline, tmp_path, items, run_id="first") == [{"n": 1, "got": 1}, {"n": 2, "got": 2}]
    assert report(tmp_path, run_id="first")["failures"][0]["type"] == "ExpectationError"
    run(pipeline, tmp_path, items, run_id="second")
    assert calls == [0, 1, 2, 3, 0, 3]


def test_an_inner_loops_operator_filters_its_own_record(tmp_path):
    def execute(self, context):
        if self.value % 2:
            raise AirflowSkipException
        return self.value

    inner = loop(
        operator(doing(execute), {"value": "{{ record.value }}"}),
        id="inner",
        items=ITEM,
        item_variable="n",
        index_variable="place",
    )
    outer = stage("each", "foreach", {"items": [[1, 2], [3]], "loop_stages": ["inner"]})
    assert run({"stages": [outer, *inner]}, tmp_path) == [[2], []]
