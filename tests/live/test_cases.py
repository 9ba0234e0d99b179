"""The cases that the command line runs, through a scheduler."""

import json
from dataclasses import replace

import pytest

from tests.support.cases import CASES, check_writes, lay_out, same

pytestmark = pytest.mark.slow

# An invalid pipeline never runs, and `test_factory` covers its placeholder.
# Where the command line fails for want of an approval, Airflow waits for one, which `test_chains` covers.
RUNNABLE = [case for case in CASES if case.exit != 2 and "--approve" not in case.mentions]
# Airflow cannot start a task in a run whose conf holds an integer of more than 64 bits, so this input is a default.
TOO_ODD_FOR_AIRFLOW = "data is only data"
PATIENCE = 900
"""All the runs take turns, so the first may end only with the last."""


def as_dag(case, name):
    if not case.file.endswith(".json"):
        return f"{case.pipeline}\nname: {name}\n"
    pipeline = json.loads(case.pipeline.lstrip("\ufeff")) if isinstance(case.pipeline, str) else case.pipeline
    if case.name == TOO_ODD_FOR_AIRFLOW:
        pipeline = {**pipeline, "input": {"properties": {"items": {"default": case.input["items"]}}}}
    # These are many, and about values and formats, which do not depend on the tasks.
    return {**pipeline, "name": name, "tasks": "one" if case.topic in ("values", "sources", "feeds") else "per_stage"}


@pytest.fixture(scope="module")
def runs(airflow):
    """All are started at once, as the scheduler takes about a second for each task in a chain."""
    folders = {}
    for number, case in enumerate(RUNNABLE):
        folder = folders[str(case)] = airflow.dags / f"case-{number}"
        files = {
            name: text.replace('"notes.txt"', json.dumps(str(folder / "notes.txt"))) if name.endswith(".py") else text
            for name, text in (case.files or {}).items()
        }
        lay_out(replace(case, pipeline=as_dag(case, folder.name), files=files), folder)
        for name, value in (case.env or {}).items():
            variable = {"key": name.removeprefix("AIRFLOW_VAR_").lower(), "value": value}
            airflow.request("POST", "/variables", json=variable)
    airflow.parse()
    return {
        str(case): airflow.trigger(folders[str(case)].name, None if case.name == TOO_ODD_FOR_AIRFLOW else case.input)
        for case in RUNNABLE
    }


@pytest.mark.parametrize("case", RUNNABLE, ids=str)
def test_a_case_behaves_as_on_the_command_line(airflow, runs, case):
    run = runs[str(case)]

    assert run.wait(PATIENCE) == ("failed" if case.exit else "success"), run.log()

    if case.exit:
        assert [text for text in case.mentions if text not in run.log("result")] == []
    elif case.name in (TOO_ODD_FOR_AIRFLOW, "an array inside a gzipped document"):
        assert json.loads(run.xcom()["json"]) == case.result  # XCom cannot hold this as it is.
    elif case.result is not None or not case.writes:
        assert same(case.result, run.xcom())
    check_writes(case, airflow.dags / run.dag_id)


def test_a_failed_loop_is_red_although_on_complete_succeeds(runs):
    run = runs["workflow: the first failure stops a plain loop, and on_complete still runs"]

    assert run.wait(PATIENCE) == "failed"
    assert [task["state"] for task in run.tasks("report") + run.tasks("each")] == ["success", "failed"]
    ranges = run.tasks("each.ranges")
    assert [task["state"] for task in ranges] == ["success", "success", "failed", "skipped", "skipped"]
    assert ranges[2]["try_number"] == 1, "an error in the data is not retried"
    assert "Record 2 (0) failed in 'div'" in run.log("each.ranges")
