"""Finds the asset that a text in `schedule.assets` stands for.

Airflow knows an asset by its name and URI together, and lets no two assets share either one. `Asset(text)` takes the
text for both, so it is not the asset of a producer that gives each its own. A reference finds that asset, but before
3.4 the run that it starts is told of no event. So the asset itself is used wherever the loader's DAGs declare it.
"""

from typing import Any

from airflow.sdk import DAG, Asset, AssetAll

from airflow_batch.factory.dags import PipelineDAG
from airflow_batch.operators import compat
from airflow_batch.operators.assets import as_assets, is_known_as


def resolve_asset_schedules(dags: list[DAG]) -> None:
    declared = [asset for dag in dags for task in dag.tasks for asset in task.outlets if isinstance(asset, Asset)]
    for dag in dags:
        if isinstance(dag, PipelineDAG) and dag.scheduled_on:
            compat.set_asset_schedule(dag, AssetAll(*(_condition(each, declared) for each in dag.scheduled_on)))


def _condition(written: str | dict[str, Any], declared: list[Asset]) -> Any:
    [own] = as_assets(written)
    if not isinstance(written, str):
        return own
    if found := next((asset for asset in declared if is_known_as(asset, written)), None):
        return found
    # It is still declared here, as no DAG may do so: Airflow's REST API and its pages update assets too.
    return own | (Asset.ref(uri=own.uri) if "://" in written else Asset.ref(name=written))
