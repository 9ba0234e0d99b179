"""The Markdown that Airflow shows with a pipeline's DAG."""

import re
from itertools import chain

from airflow_batch.operators.compat import SHOWS_FILELOC_AS_CODE
from airflow_batch.pipeline import Pipeline
from airflow_batch.values import encode, indented

_MAX_SOURCE_CHARACTERS = 100_000
_PROBLEMS_HEADING = "### This pipeline cannot run"


def pipeline_docs(pipeline: Pipeline, own: str) -> str:
    spec = pipeline.spec
    rows = [
        f"| `{stage.id}` | {stage.spec.component} | {_cell(stage.spec.description)} |"
        for stage in chain.from_iterable(stage.family() for stage in pipeline.stages.values())
    ]
    version = "" if spec.version is None else f"version {spec.version}, "
    shows_source = not SHOWS_FILELOC_AS_CODE and len(pipeline.text) <= _MAX_SOURCE_CHARACTERS
    parts = [
        spec.description,
        own,
        "\n".join(["| Stage | Component | |", "|---|---|---|", *rows]),
        spec.output and f"The result:\n\n{_code(indented(encode(spec.output)).decode())}",
        # Operators' arguments do not count towards a DAG's version, but its docs do.
        f"From `{pipeline.path.name}`, {version}digest {pipeline.digest}.",
        shows_source and _code(pipeline.text.rstrip()),
    ]
    return printable("\n\n".join(part for part in parts if isinstance(part, str) and part))


def problems_docs(problems: str) -> str:
    advice = "New runs and redrives fail until the file is mended. A run that is under way goes on."
    return f"{_PROBLEMS_HEADING}\n\n{_code(problems)}\n\n{advice}"


def problems_in(docs: str) -> str | None:
    """The inverse of `problems_docs`."""
    found = re.match(rf"{_PROBLEMS_HEADING}\n\n(`+)\n(.*)\n\1\n", docs, re.DOTALL)
    return found[2] if found else None


def printable(text: str) -> str:
    """PostgreSQL stores no NUL."""
    return text.replace("\0", "")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _code(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}\n{text}\n{fence}"
