from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, WithJsonSchema

from airflow_batch.components.base import FILTERED_OUT, Call, Component, ConfigError, Placement, StageContext, Verbatim
from airflow_batch.components.handlers import NAME, HandlerError, import_named
from airflow_batch.connections import import_airflow
from airflow_batch.errors import BatchError
from airflow_batch.expressions import literal, parse_template, struct
from airflow_batch.values import encode


class Operator(Component):
    """Builds an Airflow operator and runs it within the current task, for each record or once outside a loop.

    The output is what the operator returns. One that skips filters its record. A sensor is poked, and a trigger is
    awaited, while other records go on. Jinja is never applied, and an argument that is run as code takes no template.
    """

    class_: Annotated[Any, Verbatim(), WithJsonSchema({"type": "string", "pattern": NAME.pattern})] = Field(
        alias="class"
    )
    """`"module:Class"`, installed or in the pipeline's folder. Parsing the DAG does not import it."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The operator's keyword arguments."""

    has_effects: ClassVar[bool] = True
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "each", "component": "foreach", "config": {"items": ["bolt", "nut"], "loop_stages": ["shout"]}},
            {
                "id": "shout",
                "component": "operator",
                "config": {
                    "class": "airflow.providers.standard.operators.bash:BashOperator",
                    "args": {"bash_command": 'echo "$NAME!"', "env": {"NAME": "{{ context.item }}"}},
                },
            },
        ],
        "result": ["bolt!", "nut!"],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        target = config["class"]
        if not (NAME.fullmatch(target) if isinstance(target, str) else isinstance(target, type)):
            module, dot, name = str(target).rpartition(".")
            example = f"{module}:{name}" if dot else "airflow.providers.standard.operators.bash:BashOperator"
            yield "class", f'This must be "module:Class", such as "{example}".'
        if not isinstance(config.get("args", {}), dict):
            yield "args", "Write each argument out, so that data cannot choose which ones the operator gets."

    @classmethod
    def import_problems(cls, config: Mapping[str, Any], folder: Path) -> Iterator[tuple[str, str]]:
        import_airflow()
        from airflow_batch.services.operators.checks import problems_of

        try:
            kind = import_named(config["class"], folder)
        except HandlerError as error:
            yield "class", str(error)
        except Exception as error:
            yield "class", f"Importing it raised {type(error).__name__}: {error}"
        else:
            yield from problems_of(kind, config.get("args", {}))

    @classmethod
    def bind(cls, context: StageContext) -> Call:
        # A hand-written DAG has no file to check as its run starts.
        for key, message in cls.import_problems(context.config, context.folder):
            raise ConfigError(f"{key}: {message}")
        from airflow_batch.services.operators.execution import SKIPPED
        from airflow_batch.services.operators.stage import OperatorStage

        in_loop, bulk = context.placement.in_loop, context.placement.bulk
        stage = OperatorStage(import_named(context.config["class"], context.folder), context.stage_id, in_loop=in_loop)
        own_folder = context.state.folder if context.state else ""

        async def call(argument: Mapping[str, Any]) -> Any:
            args, run = argument["args"], argument["run"] or {}
            key = argument["key"] or _digest([run.get("started_at"), own_folder or repr(args)])
            if (output := await stage.run(args, key, run)) is not SKIPPED:
                return output
            if bulk:
                raise BatchError("The operator has skipped, but a stage with `bulk` cannot filter its records.")
            return FILTERED_OUT if in_loop else None

        filters = in_loop and not bulk
        argument = {
            "args": context.trees.get("args", literal({})),
            "key": parse_template("{{ record.key }}") if filters else literal(None),
            "run": parse_template("{{ not_null(run) }}"),
        }
        return Call(call, struct(argument), stage, filters=filters)


def _digest(value: Any) -> str:
    """What stands for `record.key` in a call that is not for one record."""
    return sha256(encode(value)).hexdigest()[:32]
