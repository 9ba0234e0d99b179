"""A file that people wrote, in JSON or in YAML: its value, and the lines of its problems."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
from pydantic import BaseModel

from airflow_batch.pipeline.json_text import find_lines, parse_json, scan
from airflow_batch.pipeline.problems import Problem, Problems
from airflow_batch.values import decode

if TYPE_CHECKING:
    from airflow_batch.pipeline.yaml_text import YamlDocument

_NOT_TEXT = re.compile(r"Must be a string.*, but is (?!null)")


class _Named(msgspec.Struct):
    name: Any = None


class Document:
    def __init__(self, text: str, file_name: str) -> None:
        self.text = text.removeprefix("\ufeff")
        self._is_yaml = file_name.lower().endswith((".yaml", ".yml"))
        self._yaml: YamlDocument | None = None

    def parse(self, problems: Problems, model: type[BaseModel] | None = None) -> Any:
        """The file's value. `model` has the keys of its format, and tells which of them YAML may leave empty."""
        if not self._is_yaml:
            return parse_json(self.text, problems)
        from airflow_batch.pipeline.yaml_keys import without_empty_keys
        from airflow_batch.pipeline.yaml_text import YamlDocument

        self._yaml = YamlDocument(self.text, problems)
        return without_empty_keys(self._yaml.value, [model] if model else [], self._yaml.is_empty)

    def written_name(self) -> Any:
        """The top-level `name`, even of a file that is broken, which so keeps its DAG and its history."""
        if self._yaml:
            return self._yaml.value.get("name") if isinstance(self._yaml.value, dict) else None
        if self._is_yaml:
            from airflow_batch.pipeline.yaml_text import yaml_name

            return yaml_name(self.text)
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(self.text, type=_Named).name
        with suppress(ValueError):
            return decode(next((token for location, token, _ in scan(self.text) if location == ("name",)), "null"))
        return None

    def with_lines(self, problems: Problems) -> list[Problem]:
        """The problems, each with its line, in the order of the file. Those of other files follow."""
        own = [problem for problem in problems.found if problem.file == problems.file]
        locations = [problem.location for problem in own if problem.line is None]
        lines = {at: self._yaml.line_of(at) for at in locations} if self._yaml else find_lines(self.text, locations)
        own = [self._hinted(replace(problem, line=problem.line or lines[problem.location])) for problem in own]
        others = [problem for problem in problems.found if problem.file != problems.file]
        return [*sorted(own, key=lambda problem: problem.line or 0), *others]

    def _hinted(self, problem: Problem) -> Problem:
        """YAML takes an expression such as {id: id} or [a, b] for an object or a list of its own."""
        if self._yaml and not problem.suggestion and _NOT_TEXT.match(problem.message):
            return replace(problem, suggestion="Put the whole value in quotes.")
        return problem
