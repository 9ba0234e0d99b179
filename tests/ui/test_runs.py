"""The routes that look across runs."""

from tests.ui import scenes


def pipelines(tab):
    return {each["dag_id"]: each for each in tab.get("http://127.0.0.1/batch/pipelines")["pipelines"]}


def test_pipelines_are_ordered_by_need_and_only_readable_ones_are_listed(tab):
    scenes.many_pipelines(tab)
    found = pipelines(tab)
    assert [(name, each["attention"]) for name, each in found.items()] == [
        ("broken", "failed"),
        ("test", "partial"),
        ("healthy", None),
        ("idle", None),
    ]
    healthy = found["healthy"]
    assert ([run["records"] for run in healthy["runs"]], healthy["watermark"]) == ([4, 3, 2], f"{scenes.HTML} 2")
    tab.hidden = {"test", "idle"}
    assert list(pipelines(tab)) == ["broken", "healthy"]


def test_airflow_says_what_has_become_of_an_unfinished_run(tab):
    def states():
        return [run["state"] for run in tab.get("http://127.0.0.1/batch/dags/test/runs")["runs"]]

    with scenes.hanging_call(tab):
        tab.lists("test", "running")
        assert (states(), pipelines(tab)["test"]["runs"][0]["state"]) == (["running"], "running")
        tab.dag_runs[0]["state"] = "failed"
        assert (states(), pipelines(tab)["test"]["attention"]) == (["failed"], "failed")
    tab.dag_runs[0]["state"] = "success"
    assert states() == ["succeeded"]
