"""The pipeline that a loop written in Python stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_batch.components.builtin.foreach import ForEach

HANDLER_STAGE = "handler"
_STAGE_KEYS = ("retry", "timeout", "rate_limit", "bulk", "effects", "expect", "budget")
_HANDLER_KEYS = ("args", "init", "method")
LOOP_OPTIONS = (*ForEach.model_fields, *_STAGE_KEYS, *_HANDLER_KEYS)


def loop_document(
    loop_id: str,
    handler: object,
    loop_stages: Sequence[Mapping[str, Any]] | None,
    options: Mapping[str, Any],
    operator: object = None,
) -> dict[str, Any]:
    """One foreach, whose items are supplied when it runs, around a `handler`, an `operator` or `loop_stages`."""
    if sum(each is not None for each in (handler, operator, loop_stages)) != 1:
        raise TypeError("Give either a handler, an operator or loop_stages.")
    config = dict(options)

    def moved(keys: Sequence[str]) -> dict[str, Any]:
        return {key: config.pop(key) for key in keys if key in config}

    if loop_stages is None:
        component, named = ("python", {"callable": handler}) if operator is None else ("operator", {"class": operator})
        own = {**named, **moved(_HANDLER_KEYS)}
        loop_stages = [{"id": HANDLER_STAGE, "component": component, "config": own, **moved(_STAGE_KEYS)}]
    inner = {
        member
        for stage in loop_stages
        for key in ("loop_stages", "on_complete")
        for member in stage.get("config", {}).get(key, ())
    }
    config |= {"items": [], "loop_stages": [stage.get("id") for stage in loop_stages if stage.get("id") not in inner]}
    return {"stages": [{"id": loop_id, "component": "foreach", "config": config}, *map(dict, loop_stages)]}
