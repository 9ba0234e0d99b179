"""The `airflow-batch` command."""

import gc
import sys
from collections.abc import Callable

import typer

from airflow_batch.cli import authoring, running, show, upkeep
from airflow_batch.cli.testing.commands import run_tests, try_pipeline
from airflow_batch.errors import BatchError, Interrupted, StoreError
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError
from airflow_batch.services.masking import masked

app = typer.Typer(
    help="Per-record batch processing for Apache Airflow, from a JSON or YAML file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": running.run,
    "try": try_pipeline,
    "test": run_tests,
    "redrive": running.redrive,
    "show": show.show,
    "validate": authoring.validate,
    "eval": authoring.evaluate,
    "init": authoring.init,
    "schema": authoring.schema,
    "components": authoring.components,
    "watermark": upkeep.watermark,
    "forget": upkeep.forget,
    "clean": upkeep.clean,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)


def main() -> None:
    """Exits with 0 on success, 1 if a run failed, and 2 if a pipeline or its input is invalid."""
    gc.freeze()  # What the imports made lives to the end, so neither a collection nor the exit need look at it.
    try:
        app()
    except (BatchError, StoreError, Interrupted, MemoryError) as error:
        print(masked(str(error)) or f"Stopped: {type(error).__name__}.", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidPipelineError | InvalidInputError) else 1)
