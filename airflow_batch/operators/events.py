"""The asset events that have started a run, which become its `run.events`.

Before 3.4, Airflow queues a run at an asset's first event. Those that follow before the run is made, as they do while
the run before is still going, start no run: they wait for whichever run a later event starts, which may be never. So a
run takes them over, and notes that in the work store, by which that later run knows to leave them out:

    events/PIPELINE/runs/RUN.json       the events that this run has taken over
    events/PIPELINE/taken/EVENT.json    the id of the run that has this event
"""

from datetime import UTC
from typing import Any

from airflow.sdk import Asset, Context

from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.state.manifest import AssetEvent
from airflow_batch.errors import BatchError
from airflow_batch.operators.assets import is_known_as
from airflow_batch.operators.compat import events_left_behind
from airflow_batch.pipeline import Pipeline
from airflow_batch.pipeline.spec import OnAssets
from airflow_batch.store import Store, key_part


def starting_events(store: Store, pipeline: Pipeline | None, context: Context) -> tuple[AssetEvent, ...]:
    """Oldest first. A run that starts afresh gets the same ones again."""
    if pipeline is None or context["dag_run"].run_type != "asset_triggered":
        return ()
    triggering = context["triggering_asset_events"]
    assets = [asset for asset in triggering if isinstance(asset, Asset)]
    events = [_converted(event) for asset in assets for event in triggering[asset]]
    if isinstance(pipeline.spec.schedule, OnAssets) and pipeline.reads("run", "events"):
        _check_none_is_missing(pipeline.spec.schedule, assets)
        folder = f"events/{key_part(pipeline.name)}"
        with locked(store, f"{folder}/taking.lock"):
            events = [event for event in events if store.get(_taken_key(folder, event)) is None]
            events += _take_over(store, folder, assets, context)
    return tuple(sorted(events, key=lambda event: event.at or ""))


def _take_over(store: Store, folder: str, assets: list[Asset], context: Context) -> list[AssetEvent]:
    run_id = context["dag_run"].run_id
    events: list[AssetEvent] = store.load(key := f"{folder}/runs/{key_part(run_id)}.json", list[AssetEvent]) or []
    if not events:
        found = (_converted(event) for asset in assets for event in events_left_behind(asset, context))
        if events := [event for event in found if store.get(_taken_key(folder, event)) is None]:
            store.save(key, events, durable=True)
    for event in events:
        store.save(_taken_key(folder, event), run_id, durable=True)
    return events


def _taken_key(folder: str, event: AssetEvent) -> str:
    return f"{folder}/taken/{key_part(f'{event.at} {event.asset} {event.dag_id} {event.run_id}')}.json"


def _converted(event: Any) -> AssetEvent:
    at = event.timestamp.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    return AssetEvent(event.asset.name, dict(event.extra or {}), event.source_dag_id, event.source_run_id, at)


def _check_none_is_missing(schedule: OnAssets, updated: list[Asset]) -> None:
    """Before 3.4, Airflow starts a run for an asset that its schedule only refers to, and leaves out the events."""
    for text in (each for each in schedule.assets if isinstance(each, str)):
        if not any(is_known_as(asset, text) for asset in updated):
            raise BatchError(
                f"Airflow has not said which updates of {text!r} started this run, so run.events would miss them. "
                'If another DAG gives that asset both a name and a URI, write it as {"name": ..., "uri": ...} in '
                "schedule.assets. See docs/chains.md."
            )
