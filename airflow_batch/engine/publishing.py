"""What a run that has succeeded tells the runs that its `publish` starts."""

from typing import Any

from airflow_batch.engine.run import Run
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree
from airflow_batch.lists.streaming import json_within
from airflow_batch.values import decode, kind_of

MAX_EXTRA_KB = 64


def extras_of(run: Run) -> list[dict[str, Any]]:
    """The `extra` of each asset in the pipeline's `publish`."""
    return [_extra(run, tree, f"publish[{index}].extra") for index, tree in enumerate(run.pipeline.extras)]


def _extra(run: Run, tree: Tree, name: str) -> dict[str, Any]:
    if (value := run.scope([tree]).evaluate(tree)) is None:
        return {}
    if not isinstance(value, dict):
        raise BatchError(f'{name} must be an object, such as {{"path": ...}}, but is of type {kind_of(value)}.')
    if (text := json_within(value, MAX_EXTRA_KB * 1024)) is None:
        raise BatchError(f"{name} takes more than {MAX_EXTRA_KB} KB. Write the data to a file, and publish its path.")
    extra: dict[str, Any] = decode(text)
    if not _survives_airflow(extra):
        raise BatchError(
            f"{name} holds NUL, or a number of more than 64 bits, which Airflow cannot pass on. "
            "Write such a number as text, with to_string()."
        )
    return extra


def _survives_airflow(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_survives_airflow, [*value, *value.values()] if isinstance(value, dict) else value))
    if isinstance(value, str):
        return "\0" not in value
    return value is None or (isinstance(value, int | float) and -(2**63) <= value < 2**63)
