"""The commands for writing pipelines. Each imports what it needs when it runs, to keep the others quick to start."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_batch.errors import did_you_mean, plural
from airflow_batch.values import encode, indented

INVALID = 2


def validate(
    paths: Annotated[list[Path], typer.Argument(help="Pipeline files, or folders to search for them.")],
) -> None:
    """Check pipelines without running them, and list every problem."""
    from airflow_batch.pipeline import InvalidPipelineError, find_pipelines, load_pipeline
    from airflow_batch.pipeline.imports import check_imports

    files: dict[Path, Path] = {}
    complaints = []
    for path in paths:
        if not (found := find_pipelines(path) if path.is_dir() else [path]):
            complaints.append(f"{path}: No *.pipeline.json or *.pipeline.yaml file is in this folder.")
        files |= {file.resolve(): file for file in found}
    names: dict[str, Path] = {}
    for file in files.values():
        try:
            check_imports(pipeline := load_pipeline(file))
            name = pipeline.name
        except InvalidPipelineError as error:
            name = error.name
            complaints += map(str, error.problems)
        if names.setdefault(name, file) != file:
            complaints.append(f"{file}: The name {name!r} is taken by {names[name]}. Give one of them another `name`.")
    if complaints:
        raise _refusal("\n".join([*complaints, f"{_count(len(complaints), 'problem')}."]))
    typer.echo(f"{_count(len(files), 'pipeline')}, no problems.")


def evaluate(
    expression: Annotated[str, typer.Argument(help="An expression, such as 'items[?value > 200].id'.")],
    file: Annotated[str | None, typer.Argument(help="The JSON to apply it to. Default: standard input.")] = None,
) -> None:
    """Try an expression on some JSON."""
    from airflow_batch.expressions import ExpressionError, parse_expression, search
    from airflow_batch.pipeline import read_json

    try:
        parse_expression(expression)
    except ExpressionError as error:
        raise _refusal(str(error)) from None
    if file is None and (sys.stdin.isatty() or not _has_content(sys.stdin.buffer)):
        data = None
    else:
        data = read_json(file or "-")
    _print_json(search(expression, data))


def init(
    dags_folder: Annotated[Path | None, typer.Argument(help="Default: Airflow's own dags folder.")] = None,
) -> None:
    """Set up a dags folder, so that each pipeline file below it becomes a DAG."""
    from airflow_batch.cli.scaffold import default_folder, set_up

    for line in set_up(dags_folder or default_folder()):
        typer.echo(line)


def schema() -> None:
    """Print the JSON Schema of a pipeline file, for completion in an editor."""
    from airflow_batch.pipeline import pipeline_schema

    _print_json(pipeline_schema())


def components(name: Annotated[str | None, typer.Argument(help="Default: list them all.")] = None) -> None:
    """List the components, or describe one with its config and an example."""
    from rich.console import Console
    from rich.markdown import Markdown

    from airflow_batch.cli.reference import component_index, component_section
    from airflow_batch.components.registry import canonical_name
    from airflow_batch.pipeline.json_schema import config_models

    models = config_models()
    if name is None:
        page = component_index(models) + "\n\n`airflow-batch components NAME` describes one."
    elif (name := canonical_name(name)) in models:
        page = component_section(name, models[name])
    else:
        raise _refusal(f"Unknown component {name!r}. {did_you_mean(name, models)}")
    Console().print(Markdown(page))


def _has_content(stream: Any) -> bool:
    """Scripts and CI give a command an empty standard input rather than a terminal."""
    return not hasattr(stream, "peek") or bool(stream.peek(1))


def _print_json(value: Any) -> None:
    typer.echo(indented(encode(value)))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {plural(noun, number)}"


def _refusal(message: str) -> typer.Exit:
    typer.echo(message, err=True)
    return typer.Exit(INVALID)
