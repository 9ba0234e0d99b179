"""Per-record batch processing for Apache Airflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_batch.components import Component as Component
    from airflow_batch.engine.runners.processor import BatchFailedError as BatchFailedError
    from airflow_batch.engine.runners.processor import BatchProcessor as BatchProcessor
    from airflow_batch.factory import load_dags as load_dags
    from airflow_batch.operators import FilterOperator as FilterOperator
    from airflow_batch.operators import ForEachOperator as ForEachOperator
    from airflow_batch.operators import JsonTransformOperator as JsonTransformOperator
    from airflow_batch.xcom import records as records

__version__ = "0.3.0"

DAG_TAG = "airflow-batch"
"""Marks the DAGs that have batch stages. From Airflow 3.4 on, only those show the Batch tab."""

# Resolved on first use: Airflow imports this package in every process, and the command line must not import Airflow.
_HOMES = {
    "BatchFailedError": "engine.runners.processor",
    "BatchProcessor": "engine.runners.processor",
    "Component": "components",
    "FilterOperator": "operators",
    "ForEachOperator": "operators",
    "JsonTransformOperator": "operators",
    "load_dags": "factory",
    "records": "xcom",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
