"""Brings a work store that an earlier release has written to the current format. No other module knows those formats.

    Format 1   Release 0.1.0: runs, and one watermark for each pipeline.
    Format 2   Release 0.2.0 added memories, scopes, and ledgers behind watermarks. It migrated nothing.
    Format 3   A ledger has one row for each key, a scope is stored as its digest, and a run knows its age.

The store is stamped only once all is done, and nothing else uses it until then. So a migration that is killed is just
run again. For that, each file that is rewritten in its place gains a mark, and whatever moves is built anew for as
long as its old self exists.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from airflow_batch.engine.loop.keys import canonical_lines, content_digest
from airflow_batch.engine.recovery.claims import claim_key
from airflow_batch.engine.recovery.ledger import Head, Ledger, open_ledger
from airflow_batch.engine.recovery.memories import UNSCOPED, takeover_folder
from airflow_batch.engine.recovery.owners import scope_digest
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.ages import Age, Use, milliseconds
from airflow_batch.engine.state.journal import read_ranges
from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.state.manifest import Manifest, StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.engine.state.plans import LoopPlan, Plan, plans_of
from airflow_batch.engine.state.watermarks import Owner, watermark_key
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from airflow_batch.pipeline import Stage, rebuild_pipeline
from airflow_batch.services.matching.digests import digests, line_table
from airflow_batch.services.matching.matcher import NO_ATTEMPTS
from airflow_batch.stats import KNOWN, PENDING, SUCCEEDED
from airflow_batch.store import FORMAT_VERSION, Store, key_part
from airflow_batch.values import decode, decode_lines, encode

log = logging.getLogger(__name__)

_Json = dict[str, Any]
_MARK = "migrated"


def migrating(store: Store) -> AbstractContextManager[None]:
    """Held for the whole of a migration, so that other processes wait for it."""
    return locked(store, "migration.lock", wait=86400)


def migrate(store: Store, pipeline: str | None = None) -> None:
    log.info("The work store %s is being migrated to format %d.", store.location, FORMAT_VERSION)
    kinds = ("runs", "memory", "takeovers", "watermarks")
    stored = {name.removesuffix(".json") for kind in kinds for name in store.names(kind)}
    for part in [key_part(pipeline)] if pipeline else sorted(stored):
        homes = (f"runs/{part}/{name}" for name in store.names(f"runs/{part}"))
        runs = [run for home in homes if (run := _migrated_run(store, home))]
        _migrate_takeovers(store, part, runs)
        for loop in store.names(f"memory/{part}"):
            for folder, head in _old_ledgers(store, f"memory/{part}/{loop}"):
                _migrate_ledger(store, folder, head, _new_place(folder), runs)
                _move_claim(store, part, folder)
                _delete_ledger(store, folder)
        for key in [f"watermarks/{part}.json", *(f"watermarks/{part}/{x}" for x in store.names(f"watermarks/{part}"))]:
            _migrate_watermark(store, part, key, runs)


def _read(store: Store, key: str) -> Any:
    return None if (data := store.get(key)) is None else decode(data)


def _rewrite(store: Store, key: str, change: Callable[[_Json], None]) -> None:
    if (value := _read(store, key)) is not None and _MARK not in value:
        change(value)
        store.save(key, value | {_MARK: True}, durable=True)


def _new_place(key: str) -> str:
    """The key of a watermark or a memory whose name held its scope's text, and ended in that text's digest."""
    parent, _, name = key.rpartition("/")
    return key if parent == "watermarks" else f"{parent}/{UNSCOPED if name == 'all' else name.rpartition('-')[2]}"


def _move_claim(store: Store, part: str, resource: str) -> None:
    if claim := store.get(f"{claim_key(part, resource)}.json"):
        store.put(f"{claim_key(part, _new_place(resource))}.json", claim)


def _owner(old: _Json | None) -> Owner | None:
    """It names no values and no stages, so the state belongs to the first run that uses it."""
    inputs = (old or {}).get("inputs") or {}
    return Owner(scope_digest(old.get("scope")), given={f"input.{k}": v for k, v in inputs.items()}) if old else None


# Runs.


def _migrated_run(store: Store, home: str) -> StoredRun | None:
    def change(old: _Json) -> None:
        old["watermark_key"] = _new_place(old.get("watermark_key") or watermark_key(old["pipeline"]))
        old["watermark_scope"] = scope_digest(old.get("watermark_scope"))
        appends = [name for name, component in old.get("stages", {}).items() if component == "write_table"]
        old["unrepeatable"] = [*old.pop("loops_with_effects", []), *appends]
        old["seeds_by_index"] = is_first_format = old.pop("format", 1) == 1
        run = StoredRun(store, store.parse(home, encode(old), Manifest))
        if is_first_format:
            old["input_digests"] = {name: content_digest(value) for name, value in run.input().items()}
            run.manifest.input_digests = old["input_digests"]
        for name in store.names(stages := f"{run.folder}/stages"):
            for plan in store.names(plans := f"{stages}/{name}/plans"):
                _rewrite(store, f"{plans}/{plan}/plan.json", lambda each: _change_plan(run, each, is_first_format))
        if is_first_format:
            _change_fingerprints(run)

    _rewrite(store, f"{home}/pin.json", change)
    return StoredRun.at(store, home)


def _change_plan(run: StoredRun, plan: _Json, is_first_format: bool) -> None:
    store, stage_folder = run.store, plan["folder"].rpartition("/plans/")[0]
    if plan.get("pieces"):
        # Files are now cut into other chunks, so a reader cannot go on from a bookmark, and must read its range anew.
        states = read_ranges(store, msgspec.convert(plan, Plan))
        unfinished = [number for number, state in enumerate(states) if not state.is_done]
        if unfinished and latest_outcome(store, stage_folder):
            plan["fingerprint"] = ""  # What it has read stays to be shown, until a redrive plans it anew.
            return
        for number in range(len(states)) if unfinished and is_first_format else unfinished:
            store.delete(f"{plan['folder']}/ranges/{number}")
        return
    count = sum(segment["count"] for segment in plan.get("items", []))
    plan["age"], plan["keys"] = run.age, list(filter(None, [plan.get("keys")]))
    plan["has_null_keys"] = bool(plan["keys"])
    if is_first_format and count:
        plan["total"] = count
        plan["items_were_given"] = plan.get("items_were_given") or run.manifest.path is None
    if plan.get("inherited") and not plan.get("marks"):  # Format 1 had an entry for every item.
        plan["marks"] = f"{plan['folder']}/marks"
        store.put(plan["marks"], bytes([KNOWN]) * count, durable=True)
    if dropped := plan.get("dropped"):
        plan["notes"] = [f"The retry has dropped {dropped:,} of the records that had failed or not run."]
    if (ledger := plan.get("ledger")) and ledger.startswith("memory/"):
        plan["ledger"] = _new_place(ledger)
    elif ledger:
        parts = key_part(run.manifest.pipeline), stage_folder.rpartition("/")[2]
        plan["ledger"] = takeover_folder(*parts, run.manifest.watermark_key)


def _change_fingerprints(stored: StoredRun) -> None:
    """Gives the work that was up to date under format 1's fingerprint the current ones."""
    store, manifest = stored.store, stored.manifest
    if manifest.path is None:
        return
    if isinstance(sources := _read(store, key := f"{stored.folder}/file-{manifest.digest}.json"), str):
        store.save(key, sources := {".json": sources}, durable=True)
    with suppress(BatchError):  # The file may name a component that is not installed here. Its work is then redone.
        run = Run(store, manifest, rebuild_pipeline(sources, Path(manifest.path)))
        for stage in run.pipeline.stages.values():
            old, new = _first_fingerprint(run, stage), {"fingerprint": run.fingerprint(stage)}
            if stage.loop_stages:
                new |= {
                    "items_fingerprint": run.items_fingerprint(stage),
                    "body_fingerprint": run.body_fingerprint(stage),
                }
            for kind, file in (("attempts", "outcome.json"), ("plans", "plan.json")):
                for name in store.names(folder := f"{run.stage_folder(stage.id)}/{kind}"):
                    if (work := _read(store, key := f"{folder}/{name}/{file}")) and work["fingerprint"] == old:
                        store.save(key, work | new, durable=True)


def _first_fingerprint(run: Run, stage: Stage) -> str:
    specs = [each.spec.model_dump(exclude={"airflow", "description"}) for each in stage.family()]
    outcomes = map(run.outcome, sorted(stage.needs))
    reports = [[packed.digest for packed in each.report.values()] if each else None for each in outcomes]
    return sha256(msgspec.json.encode([specs, reports, run.manifest.input_digest])).hexdigest()[:24]


# Watermarks and ledgers.


def _migrate_watermark(store: Store, part: str, key: str, runs: list[StoredRun]) -> None:
    if (old := _read(store, key)) is None or _MARK in old:
        return
    new = {"value": old["value"], "revision": old["revision"], "owner": _owner(old.get("owner")), _MARK: True}
    if run_id := old.get("moved_by"):
        at = milliseconds(old.get("read_at", 0))
        new["moved"] = Use(run_id, next((run.age for run in runs if run.manifest.run_id == run_id), Age(at)), at)
    store.save(_new_place(key), new, durable=True)
    if _new_place(key) != key:
        _move_claim(store, part, key)
        store.delete(key)


def _old_ledgers(store: Store, parent: str) -> list[tuple[str, _Json]]:
    heads = (
        (f"{parent}/{name}", _read(store, f"{parent}/{name}/head.json"))
        for name in store.names(parent)
        if ".lock" not in name
    )
    return [(folder, head) for folder, head in heads if head is not None and "latest_sequence" in head]


def _delete_ledger(store: Store, folder: str) -> None:
    store.delete(f"{folder}/head.json")
    store.delete(folder)


def _migrate_takeovers(store: Store, part: str, runs: list[StoredRun]) -> None:
    """There was a ledger for each series of the watermark. Only the latest of the current series is still of use."""
    for folder, head in sorted(_old_ledgers(store, f"takeovers/{part}"), key=lambda each: each[1]["latest_sequence"]):
        key, series = head["watermark"]
        current = _read(store, key) or {"revision": ""}
        if not head.get("is_closed") and series == current.get("continues", current["revision"]):
            loop_part = head["last_plan"].rpartition("/plans/")[0].rpartition("/")[2]
            _migrate_ledger(store, folder, head, takeover_folder(part, loop_part, _new_place(key)), runs)
        _delete_ledger(store, folder)


def _migrate_ledger(store: Store, folder: str, old: _Json, target: str, runs: list[StoredRun]) -> None:
    is_memory = folder.startswith("memory/")
    folders = ((run, f"{run.folder}/stages/{target.split('/')[2]}") for run in runs)
    plans = [(run, plan) for run, each in folders for plan in plans_of(store, each, LoopPlan) if plan.ledger == target]
    _delete_ledger(store, target)
    with open_ledger(store, target) as ledger:
        head = ledger.head = Head(
            loop=old.get("stage"),
            # Behind a watermark, rows were known by their content alone. No loop has this key, so they get new ones.
            key=old.get("key") if is_memory else "?",
            owner=_owner(old.get("owner")),
            series=None if is_memory else "",
            keeps_results=old.get("keeps_results", False),
            removals=is_memory,  # It was not stored, and the next run says.
            lifetime=old.get("lifetime"),
        )
        head.note(Use("an earlier one", Age(old["latest_sequence"]), old["latest_sequence"]))
        for run, plan in sorted(plans, key=lambda each: each[1].created):
            head.uses = [use for use in head.uses if use.age.start != run.age.start]
            head.note(Use(run.manifest.run_id, run.age, milliseconds(plan.created)))
        ledger.replace(_old_attempts(ledger, old, is_memory))
        head.variables = old.get("variables")
        for head.last_plan in old.get("open_plans", {}):
            head.is_open = True
            ledger.absorb()
        lines = (
            _item_lines(ledger)
            if is_memory
            else (x for _, plan in plans for x in StoredList(store, plan.items).lines())
        )
        ledger.replace(_with_new_contents(ledger, lines))
        head.last_plan = old.get("last_plan")
        head.is_open = head.last_plan in old.get("open_plans", {})  # Its run may yet go on.
        ledger.save()


def _old_attempts(ledger: Ledger, old: _Json, is_memory: bool) -> str | None:
    """Format 2 kept a key's last success and, beside it, a later attempt that had not succeeded."""
    layers = [ledger.tables.open(layer["key"]) for layer in old.get("layers", [])]

    def latest(condition: str, replaced_by: str) -> str:
        parts = []
        for place, layer in enumerate(layers):
            later = (f"SELECT key FROM {each} WHERE {replaced_by}" for each in layers[place + 1 :])
            hidden = " UNION ALL ".join([f"SELECT key FROM {NO_ATTEMPTS}", *later])
            parts.append(f"FROM {layer} ANTI JOIN ({hidden}) USING (key) WHERE {condition}")
        return f"({' UNION ALL '.join(parts)})"

    def newer(column: str) -> str:
        return f"if(tried.key IS NULL, success.{column}, tried.{column})"

    passed = [int(sequence) for sequence in old.get("moved_at", {})]
    stands = f"run >= {max(old.get('with_new_items', [0]))} AND NOT list_contains({passed}::BIGINT[], run)"
    rows = f"""(
        SELECT key, {newer("content")} AS content, tried.key IS NULL AND NOT success.forgotten AS is_done,
            if(is_done, {SUCCEEDED}, {PENDING}) AS mark, {newer("change")} AS change,
            if(success.forgotten AND tried.key IS NULL, NULL, {newer("seed")}) AS seed, success.item AS item,
            if(success.forgotten AND tried.key IS NULL, NULL, {newer("result")}) AS result,
            is_done AND success.settled AS settled, {newer("sequence")} AS run, 0::BIGINT AS read_at,
            md5(success.item)::UUID AS spelling, {newer("stored_at")} AS stored_at
        FROM {latest("done", "done")} AS success FULL JOIN {latest("NOT done", "true")} AS tried USING (key))"""
    return f"(SELECT * EXCLUDE (is_done) FROM {rows} WHERE {is_memory} OR {stands})" if layers else None


def _item_lines(ledger: Ledger) -> Iterator[bytes]:
    """The remembered items that have a number with a point or an exponent, as only their digests can differ now."""
    query = rf"SELECT item FROM {ledger.attempts()} WHERE regexp_matches(decode(item), '\d[.e]')"
    return (item + b"\n" for (item,) in ledger.tables.rows(query))


def _with_new_contents(ledger: Ledger, lines: Iterable[bytes]) -> str:
    """The attempts with today's digests of these items, in which 10.0 is 10."""
    tables = ledger.tables
    old = line_table(
        tables, (canonical_lines(decode_lines(piece)) for piece in lines), "idx, item, md5(item)::UUID AS old"
    )
    new = digests(tables, (item + b"\n" for (item,) in tables.rows(f"SELECT item FROM {old} ORDER BY idx")), None)
    changes = f"(SELECT DISTINCT old, content AS new FROM {old} JOIN {new} USING (idx) WHERE old != content)"
    return f"""(
        SELECT * EXCLUDE (old, new) REPLACE (coalesce(new, content) AS content)
        FROM {ledger.attempts()} LEFT JOIN {changes} ON content = old)"""
