import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from airflow_batch.components.base import UNCHANGED, Component, StageContext
from airflow_batch.values import preview

log = logging.getLogger(__name__)

_LONGEST = 10_000


class Logger(Component):
    """Writes a line to the task's log, or to standard error on the command line.

    It leaves `record.value` alone. A message or data of more than 10,000 characters is cut short.
    """

    message: Any = ""
    """The text."""
    level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    """How severe it is, in any letter case."""
    data: Any = None
    """A value to show after the message, as JSON."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "each", "component": "foreach", "config": {"items": ["a", "b"], "loop_stages": ["say"]}},
            {"id": "say", "component": "logger", "config": {"message": "Item {{context.index}} is {{context.item}}"}},
        ],
        "result": ["a", "b"],
    }

    @field_validator("level", mode="before")
    @classmethod
    def _in_any_spelling(cls, level: Any) -> Any:
        return {"warn": "warning"}.get(level.lower(), level.lower()) if isinstance(level, str) else level

    @classmethod
    def leaves_value(cls, config: Mapping[str, Any]) -> bool:
        return True

    def run(self, context: StageContext) -> object:
        text = self.message[:_LONGEST] if isinstance(self.message, str) else preview(self.message, _LONGEST)
        if "data" in self.model_fields_set:
            text = f"{text} {preview(self.data, _LONGEST)}".lstrip()
        log.log(logging.getLevelNamesMapping()[self.level.upper()], "%s: %s", context.stage_id, text)
        return UNCHANGED
