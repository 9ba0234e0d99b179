"""Refuses a run while another one uses the same run id, watermark, memory or source that acknowledges."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from airflow_batch.engine.run import Run
from airflow_batch.engine.state.ages import Age
from airflow_batch.engine.state.locks import LockedError, is_locked, locked
from airflow_batch.engine.state.manifest import StoredRun, run_home
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.pipeline import Pipeline
from airflow_batch.pipeline.data_flow import hands_on_state
from airflow_batch.store import Store, key_part

IsRunning = Callable[[str], bool]
"""Asks Airflow whether the DAG run with this id is under way."""

QUIET_SECONDS = 300.0
"""The command line cannot ask Airflow, and takes an unfinished run for ended once it has had no task for so long."""
_HANDOVER_SECONDS = 2.5
"""The workers of a run that was killed take up to two seconds to commit and end."""


class BusyError(BatchError):
    """Another run, or another file, uses what this run needs."""


class _Claim(Struct):
    run_id: str
    on_airflow: bool
    earlier: list[Age] = []
    """Enough of the ages of its earlier holders to tell of any run whether one of them is newer."""


def _lock_key(pipeline: str, run_id: str) -> str:
    return f"locks/{run_home(pipeline, run_id).removeprefix('runs/')}"


@contextmanager
def running_locally(store: Store, pipeline: Pipeline, run_id: str) -> Iterator[None]:
    """Held by the command line for the whole of a run."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(store, _lock_key(pipeline.name, run_id), _HANDOVER_SECONDS))
        except LockedError:
            raise BusyError(
                f"Run {run_id!r} is under way in another process, and would make each call twice."
            ) from None
        if stored := StoredRun.find(store, pipeline.name, run_id):
            _check_same_file(
                stored.manifest.path if stored.manifest.dag_run is None else None, pipeline, f"run {run_id!r}"
            )
            if _seems_to_run_on_airflow(stored):
                raise BusyError(
                    f"Run {run_id!r} is under way in Airflow. If it was stopped there, try again once it has been "
                    f"quiet for {QUIET_SECONDS / 60:g} minutes. See docs/memory.md#one-run-at-a-time."
                )
        if hands_on_state(pipeline):
            owner = store.load(key := f"claims/{key_part(pipeline.name)}/file.json", str)
            _check_same_file(owner, pipeline, "watermark and memory")
            if owner != (path := str(pipeline.path.resolve())):
                store.save(key, path)
        yield


@contextmanager
def running_on_airflow(store: Store, pipeline: str, run_id: str) -> Iterator[None]:
    """Held by each task of a run while it lives, however quiet it is, to show the command line that the run is on."""
    with locked(store, f"{_lock_key(pipeline, run_id)}.tasks/{os.urandom(8).hex()}"):
        try:
            yield
        finally:
            with suppress(StoreError):
                if store.get(f"{(home := run_home(pipeline, run_id))}/pin.json"):
                    store.save(f"{home}/seen.json", time.time())


def check_not_running_locally(store: Store, pipeline: str, run_id: str) -> None:
    try:
        with locked(store, _lock_key(pipeline, run_id), _HANDOVER_SECONDS):
            pass
    except LockedError:
        raise BusyError(
            f"Run {run_id!r} is under way on the command line. Clear this task once it has ended."
        ) from None


def claim(run: StoredRun, resource: str, what: str, is_running: IsRunning | None = None) -> None:
    """Takes a watermark or a memory for this run. No claim needs giving back, since it ends with its run."""
    store, manifest = run.store, run.manifest
    key = claim_key(key_part(manifest.pipeline), resource)
    with locked(store, f"{key}.lock"):
        holder = store.load(f"{key}.json", _Claim)
        if holder and holder.run_id == manifest.run_id:
            return
        if holder and _is_under_way(store, manifest.pipeline, holder, is_running):
            raise BusyError(
                f"Run {holder.run_id!r} is under way and uses the same {what}, so both would do the same records. "
                "Run this one again once that one has ended. See docs/memory.md#one-run-at-a-time."
            )
        ages = holder.earlier if holder else []
        if holder and (last := StoredRun.find(store, manifest.pipeline, holder.run_id)):
            ages = [*(age for age in ages if not last.age.covers(age)), last.age]
            if not last.end():
                store.save(_lost_key(last), manifest.run_id, durable=True)
        store.save(f"{key}.json", _Claim(manifest.run_id, manifest.dag_run is not None, ages))


def newer_holders(run: StoredRun, resource: str) -> list[StoredRun]:
    """The newer stored runs, if any has held the resource. Usually none has, and no run need be read."""
    held = run.store.load(f"{claim_key(key_part(run.manifest.pipeline), resource)}.json", _Claim)
    return run.newer_runs() if held and any(age.is_newer_than(run.age) for age in held.earlier) else []


def claim_key(pipeline_part: str, resource: str) -> str:
    return f"claims/{pipeline_part}/{key_part(resource)[-10:]}"


def check_claim(run: Run) -> None:
    """Stops a run that another one has taken for dead, and whose watermark or memory that one has claimed."""
    if hands_on_state(run.pipeline) and (taker := run.store.load(_lost_key(run), str)):
        raise BusyError(
            f"Run {taker!r} has taken over this run's watermark, memory or source while this one was silent, so this "
            "one stops. Redrive it once that run has ended. See docs/memory.md#one-run-at-a-time."
        )


def regain_claims(run: Run) -> None:
    """For a run that has just made its claims anew."""
    if hands_on_state(run.pipeline):
        run.store.delete(_lost_key(run))


def is_under_way(run: StoredRun) -> bool:
    """As far as the command line can tell, which cannot ask Airflow."""
    return is_locked(run.store, _lock_key(run.manifest.pipeline, run.manifest.run_id)) or _seems_to_run_on_airflow(run)


def _lost_key(run: StoredRun) -> str:
    return f"{run.folder}/lost.json"


def _is_under_way(store: Store, pipeline: str, holder: _Claim, is_running: IsRunning | None) -> bool:
    if is_locked(store, _lock_key(pipeline, holder.run_id)):
        return True
    stored = StoredRun.find(store, pipeline, holder.run_id)
    if not holder.on_airflow or (stored and stored.end()):
        return False
    return is_running(holder.run_id) if is_running else stored is not None and _seems_to_run_on_airflow(stored)


def _seems_to_run_on_airflow(run: StoredRun) -> bool:
    if run.manifest.dag_run is None or run.end():
        return False
    store, key = run.store, _lock_key(run.manifest.pipeline, run.manifest.run_id)
    if any(is_locked(store, f"{key}.tasks/{name.removesuffix('-leases')}") for name in store.names(f"{key}.tasks")):
        return True
    return time.time() - (store.load(f"{run.home}/seen.json", float) or 0) < QUIET_SECONDS


def _check_same_file(path: str | None, pipeline: Pipeline, what: str) -> None:
    """A file that has been moved is still the same one."""
    if path and Path(path).exists() and not Path(path).samefile(pipeline.path):
        raise BusyError(
            f"{path} has the same name, {pipeline.name!r}, and has used this work store. The two would share their "
            f"{what}. Give this file a `name` of its own, or use another --work-dir. "
            "See docs/memory.md#one-run-at-a-time."
        )
