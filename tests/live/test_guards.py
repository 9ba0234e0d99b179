"""Guards in the tasks of a hand-written DAG."""

import pytest

pytestmark = pytest.mark.slow

BY_HAND = """
import pathlib
from airflow.sdk import DAG
from airflow_batch import ForEachOperator

HERE = pathlib.Path(__file__).parent

def pay(n, attempt, before):
    with (HERE / "bill").open("a") as bill:
        bill.write(f"{n}\\n")
    return None if (n, attempt) == (0, 1) else [n, before]

with DAG("guarded"):
    args = {"n": "{{ record.value }}", "attempt": "{{ attempt.number }}"}
    ForEachOperator.over(
        "each",
        items=list(range(20)),
        handler=pay,
        args=args | {"before": "{{ not_null(run.previous.stats.each.spent.handler, 0) }}"},
        expect="output != null",
        retry={"delay": 0},
        budget=int((HERE / "budget").read_text()),
        rate_limit={"rate": "100/s", "shared": "vendor"},
        parallel=True,
        items_per_task=10,
    )
"""


def test_a_budget_holds_over_mapped_tasks_and_a_clear_goes_on_with_a_raised_one(airflow):
    (folder := airflow.dags / "guarded").mkdir()
    (folder / "budget").write_text("13")
    (folder / "guarded.py").write_text(BY_HAND)
    first = airflow.trigger("guarded")
    assert first.wait() == "failed"
    assert "has spent its budget: 13 of 13 calls" in first.log("each")
    assert len((folder / "bill").read_text().split()) == 13

    (folder / "budget").write_text("30")
    first.clear("each")  # The mapped tasks stay red, so the last task does their work.
    assert first.wait() == "success"
    assert first.xcom("each") == [[n, 0] for n in range(20)]
    # The first record is asked for twice, and once more if the budget stopped it between the two.
    assert (paid := len((folder / "bill").read_text().split())) in (21, 22)

    second = airflow.trigger("guarded")
    assert (second.wait(), second.xcom("each")[0]) == ("success", [0, paid])
