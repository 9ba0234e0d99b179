"""A pipeline's last run that succeeded, which is `run.previous`. It is kept apart from the runs, to outlive `clean`."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.store import Store, key_part

if TYPE_CHECKING:
    from airflow_batch.engine.state.manifest import Manifest, StoredRun


class PreviousRun(Struct):
    id: str
    started_at: str
    stats: dict[str, Any]
    """Those of each stage that has any."""


def previous_run(store: Store, pipeline: str, restarted: "Manifest | None") -> PreviousRun | None:
    """What a run that starts now pins. One that is `restarted` keeps what it had, or it could be its own previous."""
    return restarted.previous if restarted else store.load(_key(pipeline), PreviousRun)


def note_end(run: "StoredRun", *, succeeded: bool) -> None:
    """Makes a run that has succeeded the previous one of those that follow, unless a later one has succeeded too."""
    store, manifest, key = run.store, run.manifest, _key(run.manifest.pipeline)
    last = store.load(key, PreviousRun)
    if succeeded and (last is None or last.started_at <= manifest.started_at):
        store.save(key, PreviousRun(manifest.run_id, manifest.started_at, _stats(run)), durable=True)
    elif not succeeded and last and (last.id, last.started_at) == (manifest.run_id, manifest.started_at):
        # Its success is taken back: a redrive has failed, or a later loop of a hand-written DAG has.
        if manifest.previous:
            store.save(key, manifest.previous, durable=True)
        else:
            store.delete(key)


def _key(pipeline: str) -> str:
    return f"previous/{key_part(pipeline)}.json"


def _stats(run: "StoredRun") -> dict[str, Any]:
    outcomes = {stage_id: run.outcome(stage_id) for stage_id in run.manifest.stages or _stages_begun(run)}
    stats = {stage_id: outcome.member("stats", run.store) for stage_id, outcome in outcomes.items() if outcome}
    return {stage_id: each for stage_id, each in stats.items() if each is not None}


def _stages_begun(run: "StoredRun") -> list[str]:
    """The manifest of a hand-written DAG does not list its loops."""
    folder = f"{run.folder}/stages"
    attempts = (Attempt.latest(run.store, f"{folder}/{name}") for name in run.store.names(folder))
    return [start.stage for attempt in attempts if attempt and (start := attempt.start())]
