"""The recipes for a chain and for an approval, as the command line runs them."""

import getpass
import json
from pathlib import Path

import pytest

DAGS = Path(__file__).parents[2] / "dags"


def test_each_batch_is_processed_once(cli, tmp_path):
    (tmp_path / "later.csv").write_text("order,country\n0006,DE\n0007,NO\n")

    def publish(*options):
        out, _ = cli("run", DAGS / "order-batches.pipeline.yaml", *options)
        return "--event", json.dumps({"asset": "order-batch", "extra": {"path": json.loads(out)["path"]}})

    def process(*events):
        stats = json.loads(cli("run", DAGS / "batch-notices.pipeline.yaml", *events)[0])
        return stats["succeeded"], stats["skipped"]

    first, second = publish(), publish("--set", f"source={tmp_path}/later.csv")

    assert process(*first, *second) == (7, 0)
    assert process(*second) == (0, 2)


def test_only_a_large_payment_needs_an_approval(cli, tmp_path):
    payout = DAGS / "payout.pipeline.yaml"

    assert json.loads(cli("run", payout, "--set", "limit=1000")[0])["approval"] is None
    assert "Did you mean 'review'?" in cli("run", payout, "--approve", "reviw", status=2)[1]
    assert "Pay 623.75 euros?" in cli("run", payout, "--run-id", "large", status=1)[1]
    assert len(list(tmp_path.rglob("payments.csv"))) == 1

    result = json.loads(cli("redrive", payout, "--run-id", "large", "--approve", "review")[0])

    assert (result["approval"]["by"], Path(result["file"]).exists()) == (getpass.getuser(), True)


@pytest.mark.parametrize(
    ("path", "option", "value"),
    [
        ("{{ format_date(run.data_interval_start, '%F') }}.csv", "--logical-date", "2026-03-01"),
        ("{{ run.events[*].extra.path }}", "--event", '{"extra": {"path": "missing.csv"}}'),
    ],
)
def test_a_stage_that_fails_for_want_of_an_option_names_it(cli, tmp_path, path, option, value):
    file = tmp_path / "daily.pipeline.json"
    file.write_text(json.dumps({"stages": [{"id": "read", "component": "read_file", "config": {"path": path}}]}))

    assert f"start a new run with {option}." in cli("run", file, status=1)[1]
    assert option not in cli("run", file, option, value, status=1)[1]
