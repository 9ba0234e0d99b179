"""The manuals of components and functions, as Markdown made from their declarations.

`python -m airflow_batch.cli.reference docs` writes them into a folder.
"""

import inspect
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from airflow_batch.components.base import Expression, Verbatim
from airflow_batch.expressions import FUNCTIONS
from airflow_batch.expressions.functions.declaration import Function
from airflow_batch.pipeline.configs import defaults_to_current, mark_of
from airflow_batch.pipeline.descriptions import descriptions
from airflow_batch.pipeline.json_schema import config_models, model_schema
from airflow_batch.pipeline.shapes import fields_of, models_in

_WIDTH = 110
_NOTICE = "<!-- Made from the source by `python -m airflow_batch.cli.reference docs`. Edit the source. -->"

_COMPONENTS = """A stage's `component` says what it does, and its `config` holds the keys below. Any value may be
a template, unless its type says *literal* or *expression*. A default of *current* is `record.value` in a loop
(`records` in a bulk stage), else the output of the stage's only `depends_on`, else the run's input.
[The file format](format.md) has the keys that all stages share. `airflow-batch components NAME` prints a section of
this page."""

_FUNCTIONS = """These can be called in any template, expression or condition. To try one:

```sh
airflow-batch eval "round(2.675, 2)"
```"""


def pages() -> dict[str, str]:
    """Each page's text, by file name. Other packages' components are left to their own manuals."""
    models = {name: model for name, model in config_models().items() if model.__module__.startswith("airflow_batch.")}
    sections = [component_section(name, model) for name, model in models.items()]
    index = ", ".join(f"[{name}](#{name})" for name in models)
    parts = {
        "components.md": ["# Components", _NOTICE, _COMPONENTS, index, *sections],
        "functions.md": ["# Functions", _NOTICE, _FUNCTIONS, *_function_sections()],
    }
    return {name: "\n\n".join(page) + "\n" for name, page in parts.items()}


def component_index(models: Mapping[str, type[BaseModel]]) -> str:
    rows = [(f"`{name}`", _manual(model).partition("\n")[0]) for name, model in models.items()]
    return _table(("Component", "What it does"), rows)


def component_section(name: str, model: type[BaseModel]) -> str:
    parts = [f"## {name}", _manual(model), "\n".join(_settings(model))]
    if example := getattr(model, "example", None):
        stages = ",\n".join(f"  {_stage(stage)}" for stage in example["stages"])
        parts += ["Example:", _code(f'{{"stages": [\n{stages}\n]}}')]
        for file, text in example.get("files", {}).items():
            parts += [f"With the file `{file}`:", _code(text.rstrip("\n"), Path(file).suffix[1:])]
        for key in ("input", "result"):
            if key in example:
                parts.append(f"{key.title()}: " + _span(_compact(example[key]).replace('"<any>"', '"..."')))
    return "\n\n".join(parts)


def _manual(model: type[BaseModel]) -> str:
    return inspect.cleandoc(model.__doc__ or "")


def _settings(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """An item of a Markdown list for each key of a config, with the required ones first."""
    properties = model_schema(model)["properties"]
    for key, field in sorted(fields_of(model).items(), key=lambda entry: not entry[1].is_required()):
        kind = _type_name(properties[key])
        match mark_of(field):
            case Verbatim():
                kind += "; literal"
            case Expression():
                kind = "expression" if kind in ("string", "any") else f"{kind} of expressions"
        if field.is_required():
            kind += "; required"
        elif defaults_to_current(field):
            kind += "; default *current*"
        elif (value := field.get_default(call_default_factory=True)) not in (None, "", [], {}):
            kind += f"; default `{_compact(value)}`"
        meaning = descriptions(model).get(key, "").replace("\n", " ")
        yield f"- `{prefix}{key}` ({kind}): {meaning}"
        for inner in models_in(field.annotation) if not prefix else ():
            yield from _settings(inner, f"{key}.")


def _type_name(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        names = [_type_name(member) for member in schema["anyOf"]]
    elif "enum" in schema or "const" in schema:
        names = [f"`{_compact(choice)}`" for choice in schema.get("enum") or [schema["const"]]]
    else:
        names = kind if isinstance(kind := schema.get("type", "any"), list) else [kind]
    *others, last = [name for name in dict.fromkeys(names) if name not in ("null", "")] or [""]
    return f"{', '.join(others)} or {last}" if others else last


def _function_sections() -> Iterator[str]:
    functions = [function for _, function in sorted(FUNCTIONS.items())]
    yield "## Added by airflow-batch"
    yield "\n".join(_function_item(each, each.examples) for each in functions if not each.standard)
    yield "## Standard JMESPath"
    yield "[The specification](https://jmespath.org/specification.html) has examples of these."
    yield "\n".join(_function_item(each, ()) for each in functions if each.standard)


def _function_item(function: Function, examples: Iterable[tuple[str, Any]]) -> str:
    lines = [f"- {_span(function.signature)}: {' '.join(function.doc.split())}"]
    lines += [f"{_span(text)} gives {_span(_compact(result))}." for text, result in examples]
    return "\n  ".join(lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (" | ".join(" ".join(cell.split("\n")).replace("|", "\\|") for cell in row) for row in (header, *rows))
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(header) + "|", *body])


def _span(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _code(text: str, language: str = "json") -> str:
    return f"```{language}\n{text}\n```"


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _stage(stage: Mapping[str, Any]) -> str:
    """A stage as JSON, in lines that break only between its keys or those of its config."""
    if len(text := _compact(stage)) <= _WIDTH:
        return text
    head = _compact({key: value for key, value in stage.items() if key != "config"})[:-1]
    if len(config := _compact(stage["config"])) > _WIDTH - 12:
        config = "{" + f",\n{' ' * 14}".join(_compact(dict([item]))[1:-1] for item in stage["config"].items()) + "}"
    return f'{head},\n   "config": {config}}}'


if __name__ == "__main__":
    for file_name, page_text in pages().items():
        Path(sys.argv[1], file_name).write_text(page_text, encoding="utf-8")
