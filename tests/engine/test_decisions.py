"""The one function that decides what runs again, as a table."""

import pytest

from airflow_batch.engine.recovery.decisions import Action, StoredState, StoredWork, WantedState, WantedWork, decide
from airflow_batch.engine.state.ages import Age
from airflow_batch.engine.state.watermarks import Owner

KEEP, REOPEN, MATCH, START_OVER, REFUSE = Action
EFFECTS, READS = {"has_effects": True, "is_repeatable": False}, {"is_repeatable": False}
EDITED, BODY_EDITED = {"fingerprint": "new"}, {"fingerprint": "new", "body": "new"}
SENT, FAILED = {"has_effects": True}, {"is_unfinished": True, "has_earlier_failures": True}
OLD = {"newer_run": "tuesday"}

WORK = [
    # What is stored, what is now, the action, and a part of the reason.
    (None, {}, START_OVER, "has not run yet"),
    ({}, {}, KEEP, "is up to date"),
    (FAILED, {}, REOPEN, "goes on"),
    ({}, EDITED, START_OVER, "has been edited"),
    ({}, {"has_other_items": True}, START_OVER, "records have changed"),
    ({}, READS | EDITED, KEEP, "is up to date"),
    ({}, READS | EDITED | {"has_other_items": True}, MATCH, "keeps what has succeeded"),
    ({}, READS | BODY_EDITED, START_OVER, "runs again"),
    (SENT | FAILED, EFFECTS | BODY_EDITED, REOPEN, "goes on"),
    (SENT | FAILED, EFFECTS | EDITED | {"layout": "with a key"}, MATCH, "has been edited"),
    ({}, EFFECTS | BODY_EDITED, START_OVER, "runs again"),
    (SENT, READS | BODY_EDITED, START_OVER, "runs again"),
    (FAILED, READS | {"sets_variables": True}, START_OVER, "variables"),
    (SENT | FAILED, EFFECTS | {"sets_variables": True}, REOPEN, "goes on"),
    (SENT | FAILED, EFFECTS | {"can_read_afresh": True}, MATCH, "afresh"),
    (SENT, EFFECTS | {"can_read_afresh": True}, KEEP, "is up to date"),
    (SENT | FAILED | {"is_overtaken": True}, EFFECTS, MATCH, "another run"),
    (SENT | {"is_overtaken": True}, EFFECTS | OLD, KEEP, "is up to date"),
    ({"is_overtaken": True}, READS | OLD, START_OVER, "another run"),
    (SENT | FAILED | {"is_overtaken": True}, EFFECTS | OLD | {"can_tell_newer": True}, MATCH, "another run"),
    (SENT | FAILED | {"is_overtaken": True}, EFFECTS | OLD, REFUSE, "run 'tuesday' is newer"),
    (None, EFFECTS | OLD, REFUSE, "older data over newer"),
    (None, READS | OLD, START_OVER, "has not run yet"),
    (SENT, {"fingerprint": None}, REFUSE, "Give it its id back"),
]


@pytest.mark.parametrize(("stored", "now", "action", "reason"), WORK)
def test_a_stages_work(stored, now, action, reason):
    same = {"fingerprint": "same", "body": "same"}
    decision = decide(
        stored if stored is None else StoredWork(**same | stored), WantedWork("Loop 'each'", **same | now)
    )
    assert (decision.action, reason in decision.reason) == (action, True), decision.reason
    assert decision.reads_afresh == (reason == "afresh")


OWNER = Owner(values={"var.shop": "staging"}, stages={"ask": "first", "each": ""})
LIVE = {"owner": Owner(values={"var.shop": "live"}, stages=OWNER.stages)}
PROMPT = {"owner": Owner(values=OWNER.values, stages={"ask": "second", "each": ""})}
STATE = [
    ({}, {}, KEEP, "goes on"),
    ({"owner": None}, LIVE, KEEP, "goes on"),
    ({"owner": Owner()}, PROMPT, KEEP, "goes on"),
    ({}, {"owner": Owner(values=OWNER.values, stages={"renamed": "first", "each": ""})}, KEEP, "goes on"),
    ({}, LIVE, REFUSE, 'Set remember.scope to "{{ var.shop }}"'),
    ({}, LIVE | {"setting": "watermark"}, REFUSE, "watermark.scope"),
    ({}, LIVE | {"on_edit": "keep"}, REFUSE, "differs in var.shop"),
    ({}, LIVE | {"on_other_values": "keep"}, KEEP, "still counts"),
    ({}, LIVE | {"on_other_values": "redo"}, MATCH, "every record runs again"),
    ({"is_empty": True}, LIVE, KEEP, "goes on"),
    ({"is_empty": True, "owes_removals": True}, LIVE, REFUSE, "differs in var.shop"),
    ({}, PROMPT, REFUSE, "remember.on_change"),
    ({}, PROMPT | {"on_other_values": "keep"}, REFUSE, "the stage 'ask'"),
    ({}, PROMPT | {"on_edit": "keep"}, KEEP, "still counts"),
    ({}, PROMPT | {"on_edit": "redo"}, MATCH, "every record runs again"),
    ({}, PROMPT | {"on_edit": "redo"} | OLD, REFUSE, "'tuesday' is newer"),
    ({}, {"key": "sku", "on_edit": "redo"}, REFUSE, "airflow-batch forget"),
    ({"is_empty": True}, {"key": "sku"}, START_OVER, "starts empty"),
    ({"loop": "old"}, {}, REFUSE, "--stage old"),
]


@pytest.mark.parametrize(("stored", "now", "action", "reason"), STATE)
def test_state(stored, now, action, reason):
    same = {"owner": OWNER, "key": "id", "loop": "each"}
    decision = decide(StoredState(**same | stored), WantedState("the memory", **{"setting": "remember"} | same | now))
    assert (decision.action, reason in decision.reason) == (action, True), decision.reason


@pytest.mark.parametrize(
    ("newer", "older"),
    [(Age(1, 9), Age(2, 8)), (Age(2, 9), Age(1, 9)), (Age(2), Age(1, 9)), (Age(2, 1), Age(1)), (Age(2), Age(1))],
)
def test_which_run_is_newer(newer, older):
    import duckdb

    def in_sql(one, other):
        row = f"SELECT {one.start} AS run_start, {one.end or 'NULL'}::BIGINT AS run_end"
        return duckdb.execute(f"SELECT {other.newer_rows()} FROM ({row})").fetchone()[0]

    assert (newer.is_newer_than(older), older.is_newer_than(newer)) == (True, False)
    assert (in_sql(newer, older), in_sql(older, newer)) == (True, False)
