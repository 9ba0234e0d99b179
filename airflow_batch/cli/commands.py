"""Where each command is defined, and how the command line ends."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from airflow_batch.errors import BatchError, Interrupted, StoreError
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError
from airflow_batch.services.masking import masked

_COMMANDS = {
    "run": ("running", "run"),
    "try": ("testing.commands", "try_pipeline"),
    "test": ("testing.commands", "run_tests"),
    "redrive": ("running", "redrive"),
    "show": ("show", "show"),
    "runs": ("runs", "runs"),
    "history": ("runs", "history"),
    "validate": ("authoring", "validate"),
    "eval": ("authoring", "evaluate"),
    "init": ("authoring", "init"),
    "schema": ("authoring", "schema"),
    "components": ("authoring", "components"),
    "docs": ("manual", "docs"),
    "watermark": ("upkeep", "watermark"),
    "forget": ("upkeep", "forget"),
    "clean": ("upkeep", "clean"),
    "erase": ("erase", "erase"),
}


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"airflow-batch {version('airflow-batch')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """The options that come before a command's name."""


def application(wanted: str = "") -> typer.Typer:
    """With the `wanted` command alone, which spares importing the others; or with all, if there is no such command."""
    app = typer.Typer(
        help="Per-record batch processing for Apache Airflow, from a JSON or YAML file.",
        epilog="Where a message says to see docs/PAGE.md, `airflow-batch docs PAGE` prints that page.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, function = _COMMANDS[name]
        app.command(name)(getattr(import_module(f"airflow_batch.cli.{module}"), function))
    return app


def run(app: typer.Typer) -> None:
    try:
        app()
    except (BatchError, StoreError, Interrupted, MemoryError) as error:
        print(masked(str(error)) or f"Stopped: {type(error).__name__}.", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidPipelineError | InvalidInputError) else 1)
