"""A run that an earlier release stored can still be shown and redriven."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from airflow_batch.engine.recovery.owners import scope_digest
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.watermarks import read_watermark
from airflow_batch.engine.status import stage_status
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import FORMAT_VERSION, open_store, upgrade
from airflow_batch.store.local import LocalStore
from tests.engine.rig import Killed
from tests.support.running import CommandLine


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_failed_run_is_redriven(version, tmp_path, capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"store-v{version}", tmp_path, dirs_exist_ok=True)
    store = open_store(str(tmp_path / "work"))
    stored = StoredRun.find(store, "orders", "failed")
    status = stage_status(stored, "each")
    assert (status.state, status.total, str(status.counts)) == ("failed", 7, "3 succeeded, 1 failed, 1 filtered")

    result = LocalRunner(redriven(stored, load_pipeline(tmp_path / "orders.pipeline.json"))).finish()
    assert [order["id"] for order in result] == [2, 3, 4, 5, 6, 7]
    assert capsys.readouterr().out.split() == ["5", "6", "7"]
    assert status.errors[0].message == f"refused {result[3]['key']}"
    assert read_watermark(store, "orders", 0).value == 7


@pytest.fixture
def interrupted(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-v1-interrupted", tmp_path, dirs_exist_ok=True)
    return open_store(str(tmp_path / "work"), create=True), load_pipeline(tmp_path / "parcels.pipeline.json")


def test_a_finished_run_of_format_1_has_nothing_left_to_do(interrupted, capsys):
    store, pipeline = interrupted
    expected = {"labels": ["1 front", "1 back", "2 front", "2 back"], "weight": 2}
    assert LocalRunner(open_run(store, pipeline, "finished", None)).finish() == expected
    assert LocalRunner(redriven(StoredRun.find(store, "parcels", "finished"), pipeline)).finish() == expected
    assert (capsys.readouterr().out, read_watermark(store, "parcels", 0).value) == ("", 2)


def test_a_killed_run_of_format_1_goes_on_with_the_same_keys_and_so_does_its_watermark(interrupted, tmp_path, capsys):
    store, pipeline = interrupted
    result = LocalRunner(open_run(store, pipeline, "killed", None)).finish()
    assert result == {"labels": [f"{n} {side}" for n in range(3, 7) for side in ("front", "back")], "weight": 10}
    calls = capsys.readouterr().out.splitlines()
    assert (calls[:2], len(calls)) == ((tmp_path / "calls-in-flight.txt").read_text().splitlines(), 4)

    with (tmp_path / "parcels.csv").open("a") as file:
        file.write("7,1\n")
    assert LocalRunner(open_run(store, pipeline, "next", None)).finish()["labels"] == ["7 front", "7 back"]


class TestStateOfFormat2:
    """See make_store_v2_state.py for what its runs did."""

    @pytest.fixture
    def folder(self, tmp_path):
        shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-v2-state", tmp_path, dirs_exist_ok=True)
        return tmp_path

    @staticmethod
    def go(folder, name, run_id, rows=None, **given):
        if rows:
            lines = (f'{{"price": {price}, "id": {id}}}\n' for id, price in rows.items())
            (folder / f"{run_id}.jsonl").write_text("".join(lines))
        pipeline, store = load_pipeline(folder / f"{name}.pipeline.json"), open_store(str(folder / "work"))
        return LocalRunner(open_run(store, pipeline, run_id, {"day": run_id, **given} if rows else None)).finish()

    def check_memory(self, folder, capsys):
        rows = {1: 10, 2: 21, 3: 30, 5: 50}
        assert self.go(folder, "prices", "wednesday", rows, tenant="north-secret") == [3, 5]
        assert capsys.readouterr().out.splitlines() == ["changed 3", "added 5"]

    def test_a_memory_goes_on_and_its_scope_is_no_longer_in_the_clear(self, folder, capsys):
        self.check_memory(folder, capsys)
        files = [path for path in (folder / "work").rglob("*.json") if not path.name.startswith("input-")]
        assert [path for path in files if "-secret" in f"{path.relative_to(folder)}{path.read_text()}"] == []

    def test_a_run_is_redriven_and_a_killed_one_goes_on(self, folder, capsys):
        store, pipeline = open_store(str(folder / "work")), load_pipeline(folder / "prices.pipeline.json")
        assert LocalRunner(redriven(StoredRun.find(store, "prices", "tuesday"), pipeline)).finish() == [2, 3, 4]
        assert self.go(folder, "prices", "killed") == [1, 2, 3]
        assert self.go(folder, "prices", "next", {1: 1, 2: 2, 3: 3}, tenant="south-secret") == []
        assert capsys.readouterr().out.splitlines() == ["changed 3", "added 3"]

    def test_watermarks_and_the_successes_behind_one_hold(self, folder, capsys):
        assert self.go(folder, "sync", "last", {1: 1, 2: 2.0, 3: 3, 4: 4, 5: 5}) == [2, 3, 4, 5]
        assert self.go(folder, "sync", "other", {7: 7, 8: 8}, area="by hand") == [8]
        assert capsys.readouterr().out.splitlines() == ["added 3", "added 5", "added 8"]

    def test_an_old_run_knows_that_it_is_old(self, folder, capsys):
        store, pipeline = open_store(str(folder / "work")), load_pipeline(folder / "sync.pipeline.json")
        assert LocalRunner(redriven(StoredRun.find(store, "sync", "held"), pipeline)).finish() == [2]
        assert (capsys.readouterr().out, read_watermark(store, "sync", 0, scope_digest("main")).value) == ("", 1)

    def test_try_leaves_it_as_it_is(self, folder):
        before = {path: path.read_bytes() for path in (folder / "work").rglob("*") if path.is_file()}
        out, _ = CommandLine(folder)(
            *(
                "try",
                "prices.pipeline.json",
                "--work-dir",
                "work",
                "--set",
                "day=tuesday",
                "--set",
                "tenant=north-secret",
            )
        )
        assert "2 done by an earlier run" in out
        assert {path: path.read_bytes() for path in (folder / "work").rglob("*") if path.is_file()} == before

    @pytest.mark.slow
    def test_a_migration_that_is_killed_again_and_again_still_ends_right(self, folder, capsys):
        """Each try gets a few writes further than the one before, so that a kill comes between any two steps."""
        for allowed in count(1):
            writes = count(1)

            def before(key, allowed=allowed, writes=writes):
                if next(writes) > allowed:
                    raise Killed

            store = LocalStore(str(folder / "work"))
            for name in ("create", "delete"):
                change = getattr(store, name)
                setattr(store, name, lambda key, change=change, **more: before(key) or change(key, **more))
            with suppress(Killed):
                upgrade(store)
                break
        assert allowed > 10
        self.check_memory(folder, capsys)
        assert self.go(folder, "sync", "last", {1: 1, 2: 2.0, 3: 3, 4: 4}) == [2, 3, 4]
        assert capsys.readouterr().out.splitlines() == ["added 3"]
