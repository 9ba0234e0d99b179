"""One story for each way in which the five rules for state used to be broken."""

import sqlite3
import time

import pytest

from airflow_batch.engine.recovery import claims
from airflow_batch.engine.recovery.memories import forget
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.search.finding import records_of
from airflow_batch.engine.state.manifest import DagRunKey, Schedule
from airflow_batch.engine.status import stage_status
from airflow_batch.engine.variables import given_variables
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError
from airflow_batch.store import open_store
from tests.engine.rig import Killed, Service, Tasks, WatchedStore
from tests.support.running import lay_out, loop, plain, python, redrive, run, stage, stored_run, transform


class Sync:
    """Sends `rows.jsonl`, whose rows are given as `id=n`, through a check, the effect, and a confirmation."""

    def __init__(self, folder, remember=True, to="crm", before=(), **config):
        self.folder, self.remember, self.to, self.before, self.config = folder, remember, to, list(before), config
        self.early, self.late, self.dies_at, self.is_dead, self.days = set(), set(), None, False, 0

    def send(self, row, change, to):
        self.sent.append(f"{change} {row['id']}={row['n']}")
        if row["id"] == self.dies_at:
            self.is_dead = True
            raise Killed
        return row

    def watch(self, number, key):
        if self.is_dead:
            raise Killed

    @property
    def pipeline(self):
        body = [
            stage("wanted", "filter", {"condition": "item.n >= 0"}),
            python("check", lambda row: row | {} if row["id"] not in self.early else 1 / 0, effects=False),
            python(
                "send", self.send, {"args": {"row": "{{record.value}}", "change": "{{record.change}}", "to": self.to}}
            ),
            python("confirm", lambda row: row["id"] if row["id"] not in self.late else 1 / 0, effects=False),
        ]
        config = {"key": "id", "remember": self.remember, "break_on_error": False, "fail_if_all_fail": False}
        each = loop(*body, items="{{stages.read.output}}", **config | self.config)
        schema = {"properties": {"token": {"writeOnly": True}}}
        return {"input": schema, "stages": [stage("read", "read_file", {"path": "rows.jsonl"}), *self.before, *each]}

    def write(self, **rows):
        (self.folder / "rows.jsonl").write_text("".join(f'{{"id": "{id}", "n": {n}}}\n' for id, n in rows.items()))

    def __call__(self, input=None, *, date=None, restart=None, early="", late="", dies_at=None, **rows):
        """Returns what was sent."""
        self.write(**rows)
        self.sent, self.early, self.late, self.dies_at, self.is_dead = [], set(early), set(late), dies_at, False
        self.days += 1
        store, schedule = WatchedStore(self.folder, self.watch), Schedule(date, date, date)
        pipeline, run_id = lay_out(self.pipeline, self.folder), restart or f"day-{self.days}"
        LocalRunner(open_run(store, pipeline, run_id, input, restart=bool(restart), schedule=schedule)).finish()
        return self.sent

    def redrive(self, run_id):
        self.sent, self.early, self.late = [], set(), set()
        return redrive(self.pipeline, self.folder, run_id=run_id), self.sent


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))


class TestTheLatestAttemptCounts:
    def test_a_value_that_changes_back_is_sent_again_unless_no_effect_was_reached(self, tmp_path):
        sync = Sync(tmp_path)
        sync(a=1, b=1, c=1, d=10)
        assert sync(a=0, b=0, c=-1, d=10.0, late="a", early="b") == ["changed a=0"]
        assert sync(a=1, b=1, c=1, d="1e1") == ["changed a=1"]

    def test_a_kill_leaves_in_doubt_what_the_run_had_changed_and_a_stop_does_not(self, tmp_path):
        sync = Sync(tmp_path, break_on_error=True)
        sync(a=1, b=1, c=1)
        with pytest.raises(BatchError):
            sync(a=0, b=0, c=1, early="a")
        assert sync(a=1, b=1, c=1) == []
        with pytest.raises(Killed):
            sync(a=0, b=0, c=1, dies_at="b")
        assert sync(a=1, b=1, c=1) == ["changed a=1", "changed b=1"]

    def test_a_key_that_may_be_there_is_removed_even_if_it_is_forgotten_or_has_expired(self, tmp_path, monkeypatch):
        sync = Sync(tmp_path, {"removals": True, "for": "1h"})
        sync(a=1, b=1, c=1, d=1, z=1, late="a", early="b")
        assert forget(open_store(str(tmp_path / "work")), "test", "each", ["c"]) == 1
        assert sync(d=1, z=1) == ["removed a=1", "removed c=1"]
        monkeypatch.setattr("time.time", lambda now=time.time: now() + 3601)
        assert sync(z=1) == ["added z=1", "removed d=1"]

    def test_a_logger_that_reads_the_watermark_changes_nothing(self, tmp_path):
        service, say = Service(2), stage("say", "logger", {"message": "{{run.watermark}} {{input.items}}"})
        pipeline = {
            "watermark": {"initial": 0, "next": 9, "scope": "all"},
            "stages": loop(
                say, python("call", service), items="{{input.items[?@ > $.run.watermark]}}", break_on_error=False
            ),
        }
        for items in ([1, 2], [1, 2, 3]):
            run(pipeline, tmp_path, {"items": items}, run_id=str(items))
        assert service.calls == [1, 2, 2, 3]


class TestStateBelongsToWhatMadeIt:
    def test_a_variable(self, tmp_path):
        sync = Sync(tmp_path, to="{{var.shop}}")
        with given_variables({"shop": "staging"}):
            sync(a=1)
        with given_variables({"shop": "live"}):
            with pytest.raises(BatchError, match=r"var\.shop.*remember\.scope.*on_change"):
                sync(a=1)
            sync.remember = {"scope": "{{var.shop}}"}
            assert (sync(a=1), sync(a=1)) == (["added a=1"], [])

    def test_a_key_that_may_have_reached_one_destination_is_not_removed_from_another(self, tmp_path):
        sync = Sync(tmp_path, {"removals": True}, to="{{var.shop}}")
        with given_variables({"shop": "staging"}):
            assert sync(a=1, late="a") == ["added a=1"]
        with given_variables({"shop": "live"}), pytest.raises(BatchError, match=r"differs in var\.shop"):
            sync(b=1)
        with given_variables({"shop": "staging"}):
            assert sync(b=1) == ["added b=1", "removed a=1"]

    def test_a_secret_that_comes_through_another_stage_and_is_stored_only_as_a_digest(self, tmp_path):
        sync = Sync(tmp_path, to="{{stages.where.output}}", before=[transform("where", "length({{input.token}})")])
        sync({"token": "first-secret"}, a=1)
        with pytest.raises(BatchError, match=r"differs in input\.token"):
            sync({"token": "other-secret"}, a=1)
        sync.remember = {"scope": "{{input.token}}"}
        assert [sync({"token": token}, a=1) for token in ("other-secret", "first-secret")] == [["added a=1"], []]
        files = [path for path in (tmp_path / "work").rglob("*") if path.is_file()]
        assert [path for path in files if b"-secret" in bytes(path.relative_to(tmp_path)) + path.read_bytes()] == []

    def test_a_secret_in_headers_may_change_and_any_other_value_there_may_not(self, tmp_path):
        headers = {"Authorization": "{{input.token}}", "X-Shop": "{{input.shop}}"}
        call = stage(
            "call", "http_request", {"url": "http://127.0.0.1:9", "headers": headers}, when="context.item == 0"
        )
        schema = {"properties": {"token": {"writeOnly": True}, "shop": {}}}
        pipeline = {"input": schema, "stages": loop(call, items=[1], key="@", remember=True)}
        assert run(pipeline, tmp_path, {"token": "first-secret", "shop": 1}, run_id="1") == [1]
        assert run(pipeline, tmp_path, {"token": "other-secret", "shop": 1}, run_id="2") == []
        with pytest.raises(BatchError, match=r"differs in input\.shop from"):
            run(pipeline, tmp_path, {"token": "other-secret", "shop": 2}, run_id="3")

    @pytest.mark.parametrize(("answer", "sent"), [("keep", []), ("redo", ["changed a=1"])])
    def test_an_edit(self, answer, sent, tmp_path):
        sync = Sync(tmp_path, {"removals": True})
        sync(a=1, b=1)
        sync.to = "another prompt"
        with pytest.raises(BatchError, match=r"the stage 'send'.*on_change"):
            sync(a=1)
        sync.remember["on_change"] = answer
        assert (sync(a=1), sync(a=1)) == ([*sent, "removed b=1"], [])

    def test_a_redrive_answers_an_edit(self, tmp_path):
        sync = Sync(tmp_path)
        sync(a=1, b=1, late="b")
        sync.to = "mended"
        assert (sync.redrive("day-1"), sync(a=1, b=1)) == ((["a", "b"], ["added b=1"]), [])

    def test_a_watermark(self, tmp_path):
        stages = [transform("where", "{{var.shop}}"), transform("new", "[{{stages.where.output}}, {{run.watermark}}]")]
        pipeline = {"watermark": {"initial": 0, "next": 1}, "stages": stages}
        with given_variables({"shop": "staging"}):
            run(pipeline, tmp_path, run_id="1")
        with given_variables({"shop": "live"}), pytest.raises(BatchError, match=r"var\.shop.*watermark\.scope"):
            run(pipeline, tmp_path, run_id="2")


class TestOlderNeverOverwritesNewer:
    @pytest.mark.parametrize("is_cleaned", [False, True])
    def test_a_late_run_skips_what_a_newer_one_has_seen_even_if_that_skipped_it(self, is_cleaned, tmp_path):
        sync = Sync(tmp_path)
        sync(a=1, b=1, date="2026-01-01T00:00:00Z")
        sync(a=1, date="2026-01-03T00:00:00Z")
        if is_cleaned:
            remove(stored_run(tmp_path, "day-2"))
        assert sync(a=2, b=2, c=2, date="2026-01-02T00:00:00Z") == ["changed b=2", "added c=2"]
        assert "skips 1 record, as run 'day-2' is newer" in stage_status(stored_run(tmp_path, "day-3"), "each").notes[0]

    def test_with_removals_a_restart_of_an_old_run_skips_all(self, tmp_path):
        sync = Sync(tmp_path, {"removals": True})
        sync(a=1, b=1)
        sync(a=2, c=1)
        assert (sync(a=1, b=1, restart="day-1"), sync(a=2, c=1)) == ([], [])

    def test_a_file_that_a_newer_run_has_read_is_not_read_again(self, tmp_path):
        sync = Sync(tmp_path)
        sync(a=1, b=1, c=1, late="bc")
        sync(c=2, d=1)
        assert sync.redrive("day-1") == (["a", "b"], ["added b=1"])

    def test_a_record_that_is_read_afresh_is_sent_and_the_newer_run_does_not_undo_that(self, tmp_path):
        rows, service = [{"id": 1, "n": 1}, {"id": 2, "n": 1}], Service(1, 2)
        each = loop(python("call", service, {"data": "{{record.value.n}}"}), items="{{stages.select.output}}", key="id")
        each[0]["config"]["remember"] = True
        pipeline = {"stages": [python("select", lambda _: rows, effects=False), *each]}
        for run_id in ("monday", "tuesday"):
            with pytest.raises(BatchError):
                run(pipeline, tmp_path, run_id=run_id)
            rows = [{"id": 2, "n": 2}, {"id": 1, "n": 2}]
        rows, service.refuses, service.calls = [{"id": 1, "n": 3}, {"id": 2, "n": 3}], set(), []
        redrive(pipeline, tmp_path, run_id="monday")
        redrive(pipeline, tmp_path, run_id="tuesday")
        assert service.calls == [3, 3]


class TestNothingIsEmptiedByAccident:
    def test_a_list_that_is_only_a_part_is_refused(self, tmp_path):
        each = loop(transform("t", "@"), key="@", remember=True)

        def load(data, **config):
            table = stage("load", "write_table", {"sqlite": "a.db", "table": "t", "key": "id", "data": data, **config})
            return lay_out({"watermark": {"initial": 0, "next": 1}, "stages": [*each, table]}, tmp_path)

        for data, config, cause in [
            ("{{stages.each.output}}", {"delete_missing": True}, "remember.results"),
            ("{{input.rows[?id > $.run.watermark]}}", {"mode": "replace"}, "run.watermark"),
        ]:
            with pytest.raises(InvalidPipelineError, match=cause):
                load(data, **config)
            assert load(data, **config, max_removed_percent=100)
        assert load(["{{stages.each.stats}}"], mode="replace")


class TestNothingIsDoneTwice:
    @staticmethod
    def appending(expression, load_id="load"):
        each = loop(transform("t", expression), items="{{stages.read.output}}", max_failed_records=1)
        load = stage(load_id, "write_table", {"sqlite": "a.db", "table": "t", "data": "{{stages.each.output}}"})
        return {"stages": [stage("read", "read_file", {"path": "a.json"}), *each, load]}

    @staticmethod
    def rows(folder):
        return sqlite3.connect(folder / "a.db").execute("select count(*) from t").fetchone()[0]

    def test_an_unedited_loop_keeps_its_results_so_an_append_adds_only_the_mended_row(self, tmp_path, monkeypatch):
        pipeline = self.appending("{n: 12 / @, at: now()}")
        run(pipeline, tmp_path, files={"a.json": "[1, 2, 0, 3, 4]"})
        time.sleep(1.05 - time.time() % 1)
        redrive(pipeline, tmp_path, files={"a.json": "[1, 2, 6, 3, 4]"})
        assert self.rows(tmp_path) == 5

    def test_an_append_of_the_same_records_in_another_shape_or_under_another_id_is_refused(self, tmp_path):
        run(self.appending("{n: 12 / @}"), tmp_path, files={"a.json": "[1, 2, 0, 3, 4]"})
        with pytest.raises(BatchError, match="Give it its id back"):
            redrive(self.appending("{n: 12 / @}", "renamed"), tmp_path)
        with pytest.raises(BatchError, match="4 that had succeeded are gone, and 5 are new"):
            redrive(self.appending("{n: 100 + @}"), tmp_path)
        assert self.rows(tmp_path) == 4

    def test_a_redrive_removes_the_runs_own_stale_files_and_no_others(self, tmp_path):
        write = stage("write", "write_file", {"data": "{{stages.read.output}}", "path": "out/{{item}}.json"})
        pipeline = {"stages": [stage("read", "read_file", {"path": "a.json"}), write]}
        run(pipeline, tmp_path, files={"a.json": '["a", "typo", "taken"]', "out/other.json": "[]"})
        redrive(pipeline, tmp_path, files={"a.json": '["a", "b"]', "out/taken.json": '["by another run"]'})
        assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == ["a", "b", "other", "taken"]

    def test_a_success_keeps_the_item_that_ran_and_the_next_run_sends_the_edit(self, tmp_path):
        sync = Sync(tmp_path)
        sync(a=1, b=1, late="b")
        sync.write(a=2, b=2)
        assert sync.redrive("day-1") == (["a", "b"], ["added b=2"])
        records = records_of(stored_run(tmp_path, "day-1"), "each").at([0, 1])
        assert [(each.item["n"], each.is_edited) for each in records] == [(1, True), (2, False)]
        assert sync(a=2, b=2) == ["changed a=2"]

    def test_calls_may_share_an_idempotency_key_only_if_their_services_or_their_records_differ(self, tmp_path):
        def post(id, url, **keys):
            return stage(
                id, "http_request", {"url": url, "body": 1, "headers": {"idempotency-key": "{{record.key}}"}}, **keys
            )

        first = post("first", "http://127.0.0.1:1/a")
        assert lay_out(
            {
                "stages": loop(
                    first, post("b", "http://127.0.0.1:2"), post("c", "http://127.0.0.1:1", when="context.item")
                )
            },
            tmp_path,
        )
        with pytest.raises(InvalidPipelineError, match="'first' sends the same Idempotency-Key"):
            lay_out({"stages": loop(first, post("second", "http://127.0.0.1:1/b"))}, tmp_path)


class TestOneRunAtATime:
    def test_a_quiet_task_keeps_its_claim_and_a_run_that_has_lost_it_stops(self, tmp_path, monkeypatch):
        service = Service()
        pipeline = {"stages": loop(python("call", service), key="@", remember=True, items_per_task=1)}
        tasks = Tasks(pipeline, tmp_path, {"items": [1, 2]}, dag_run=DagRunKey(None, None, 0))
        with claims.running_on_airflow(tasks.run().store, "test", "test"):
            tasks.split(), tasks.range(0)
            monkeypatch.setattr("time.time", lambda now=time.time: now() + 3600)
            with pytest.raises(claims.BusyError, match="is under way"):
                run(pipeline, tmp_path, {"items": [2]}, run_id="beside")
        monkeypatch.setattr("time.time", lambda now=time.time: now() + 3600)
        run(pipeline, tmp_path, {"items": [2]}, run_id="beside")
        with pytest.raises(BatchError, match="'beside' has taken over"):
            tasks.range(1)
        assert plain(LocalRunner(redriven(stored_run(tmp_path), tasks.pipeline)).finish()) == [1]
        assert service.calls == [1, 2]
