"""Registers the Batch pages with Airflow. Every task imports this module, so they are imported on first use."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_batch import DAG_TAG, notes


class _LazyTab:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_batch.ui.access import guarded_tab

        await guarded_tab()(scope, receive, send)


class BatchPlugin(AirflowPlugin):
    name = "airflow_batch"

    listeners = [notes]  # noqa: RUF012
    fastapi_apps = [{"name": "Batch", "app": _LazyTab(), "url_prefix": "/batch"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Batch",
            "destination": "dag_run",
            "url_route": "batch",
            # A relative address starts at Airflow's base URL, whatever its prefix.
            "href": "batch/dags/{DAG_ID}/runs/{RUN_ID}/",
            # Before 3.4, Airflow ignores this, and shows the tab on every DAG.
            "applies_to": {"dag.tags.name": [DAG_TAG]},
        },
        {
            "name": "Batch",
            "destination": "dag",
            "url_route": "batch-runs",
            "href": "batch/dags/{DAG_ID}/",
            "applies_to": {"dag.tags.name": [DAG_TAG]},
        },
        {
            "name": "Batch",
            "destination": "nav",
            "url_route": "batch-pipelines",
            "href": "batch/",
            "nav_top_level": True,
        },
    ]
