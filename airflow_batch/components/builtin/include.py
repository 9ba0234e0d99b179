"""The `include` component. `pipeline.includes` puts the included file's stages in its place before anything runs."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import Component, Compute, Operation, Placement, StageContext, Verbatim


class Include(Component):
    """Runs the stages of another pipeline file, in a loop or outside one.

    The output is that file's result. Its stages run as if they were written here, under the ids `ID__STAGE`, and see
    only their own `input`, `run` and `var`. The file is pinned with the run.
    """

    path: Annotated[str, Verbatim()] = Field(min_length=1)
    """The file, in JSON or YAML, from this file's folder. It is no DAG itself unless it is named `*.pipeline.*`."""
    input: dict[str, Any] = Field(default_factory=dict)
    """Its input, which gets the defaults and the checks of its own `input` schema."""

    compiles: ClassVar[bool] = True
    takes_bulk: ClassVar[bool] = False
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "each", "component": "foreach", "config": {"items": [10, 20], "loop_stages": ["net"]}},
            {
                "id": "net",
                "component": "include",
                "config": {"path": "shared/net.yaml", "input": {"gross": "{{ record.value }}"}},
            },
        ],
        "files": {
            "shared/net.yaml": "input:\n  properties: {gross: {type: number}, rate: {default: 0.25}}\nstages:\n"
            "  - id: divide\n    component: json_transform\n    config:\n      expression: gross / (1 + rate)\n"
        },
        "result": [8, 16],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if any(text in config["path"] for text in ("{{", "://", "\0")):
            yield "path", "An included file is read when the pipeline is loaded, so give a local path, not a template."

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        # What remains of an include are stages that compute its input and its result.
        return Compute(context.trees["value"])
