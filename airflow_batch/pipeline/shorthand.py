"""The pipeline that a loop written in Python stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_batch.components.builtin.foreach import ForEach

HANDLER_STAGE = "handler"
_STAGE_KEYS = ("retry", "timeout", "rate_limit", "bulk")
_HANDLER_KEYS = ("args", "init")
LOOP_OPTIONS = (*ForEach.model_fields, *_STAGE_KEYS, *_HANDLER_KEYS)


def loop_document(
    loop_id: str, handler: object, loop_stages: Sequence[Mapping[str, Any]] | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """One foreach, whose items are supplied when it runs, around a `handler` or around `loop_stages`."""
    if (handler is None) == (loop_stages is None):
        raise TypeError("Give either a handler or loop_stages.")
    config = dict(options)

    def moved(keys: Sequence[str]) -> dict[str, Any]:
        return {key: config.pop(key) for key in keys if key in config}

    if loop_stages is None:
        python = {"callable": handler, **moved(_HANDLER_KEYS)}
        loop_stages = [{"id": HANDLER_STAGE, "component": "python", "config": python, **moved(_STAGE_KEYS)}]
    inner = {
        member
        for stage in loop_stages
        for key in ("loop_stages", "on_complete")
        for member in stage.get("config", {}).get(key, ())
    }
    config |= {"items": [], "loop_stages": [stage.get("id") for stage in loop_stages if stage.get("id") not in inner]}
    return {"stages": [{"id": loop_id, "component": "foreach", "config": config}, *map(dict, loop_stages)]}
