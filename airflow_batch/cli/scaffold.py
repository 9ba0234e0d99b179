"""What `airflow-batch init` writes into a dags folder."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from airflow_batch.errors import BatchError
from airflow_batch.pipeline import find_pipelines, pipeline_schema
from airflow_batch.settings import airflow_home, airflow_option

SCHEMA_FILE = "pipeline.schema.json"

_LOADER = '''"""Makes an Airflow DAG of every *.pipeline.json and *.pipeline.yaml below this folder."""

from airflow_batch import load_dags

load_dags(globals())
'''

_STARTER = """{
  "$schema": "./pipeline.schema.json",
  "description": "Prices each order, and adds them up.",
  "input": {
    "type": "object",
    "properties": {
      "orders": {
        "type": "array",
        "items": {"type": "object"},
        "default": [{"id": "A", "price": 20, "quantity": 2}, {"id": "B", "price": 5, "quantity": 3}]
      }
    }
  },
  "stages": [
    {"id": "each-order", "component": "foreach", "config": {"items": "{{ input.orders }}", "loop_stages": ["price"]}},
    {"id": "price", "component": "json_transform", "config": {"expression": "{id: id, total: price * quantity}"}}
  ],
  "result": {
    "orders": "{{ stages.each-order.output }}",
    "total": "{{ sum(stages.each-order.output[*].total) }}"
  }
}
"""


_STARTER_TEST = """{
  "tests": [
    {
      "name": "each order is priced",
      "input": {"orders": [{"id": "A", "price": 2.5, "quantity": 4}]},
      "expect": {"result": {"orders": [{"id": "A", "total": 10}], "total": 10}}
    },
    {
      "name": "an order without a price fails the run",
      "input": {"orders": [{"id": "A", "quantity": 4}]},
      "expect": {"error": "Loop 'each-order' failed", "that": ["stages.each-order.failures[0].item.id == 'A'"]}
    }
  ]
}
"""


def default_folder() -> Path:
    return Path(airflow_option("core", "dags_folder") or airflow_home() / "dags").expanduser()


def set_up(folder: Path) -> Iterator[str]:
    """Writes what the folder lacks, and tells what was done and what to do next."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield _write_loader(folder)
        yield _write_schema(folder / SCHEMA_FILE)
        if not (pipelines := find_pipelines(folder)):
            pipelines = [folder / "starter.pipeline.json"]
            yield _create(pipelines[0], _STARTER)
            if not (test := folder / "starter.test.json").exists():
                yield _create(test, _STARTER_TEST)
    except OSError as error:
        raise BatchError(f"Cannot set up {error.filename or folder}: {error.strerror}.") from None
    yield f"""
Every *.pipeline.json or *.pipeline.yaml below {folder} is now a DAG. Next:
  airflow-batch try {shlex.quote(str(pipelines[0]))}
  airflow-batch run {shlex.quote(str(pipelines[0]))}
  airflow-batch validate {shlex.quote(str(folder))}
  airflow-batch test {shlex.quote(str(folder))}
  airflow-batch components
For completion in your editor, start a pipeline with "$schema": "./{SCHEMA_FILE}",
or in YAML with the comment # yaml-language-server: $schema=./{SCHEMA_FILE}
Run init again after you upgrade or add components, to refresh that schema."""


def _write_loader(folder: Path) -> str:
    # A second loader would define each DAG twice.
    for file in sorted(folder.glob("*.py")):
        if file.is_file() and b"airflow_batch" in (source := file.read_bytes()) and b"load_dags(" in source:
            return f"Kept {file}, which loads pipelines already."
    if (loader := folder / "batch_pipelines.py").exists():
        raise BatchError(f"{loader} exists and is not a loader. Rename it, or add these lines to it:\n\n{_LOADER}")
    return _create(loader, _LOADER)


def _write_schema(path: Path) -> str:
    schema = pipeline_schema()
    text = json.dumps(schema, indent=2) + "\n"
    if not path.exists():
        return _create(path, text)
    if f'"title": "{schema["title"]}"'.encode() not in path.read_bytes():
        return f"Kept {path}, which is not ours. `airflow-batch schema` prints the one for pipelines."
    path.write_text(text, encoding="utf-8")
    return f"Refreshed {path}"


def _create(path: Path, text: str) -> str:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return f"Wrote {path}"
