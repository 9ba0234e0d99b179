"""From a file, and those that it includes, to a `Pipeline` or to all of its problems."""

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from airflow_batch.pipeline.discovery import stem_of
from airflow_batch.pipeline.documents import Document
from airflow_batch.pipeline.includes import expand_includes
from airflow_batch.pipeline.inputs import check_secret_defaults
from airflow_batch.pipeline.json_text import MAX_FILE_MB, TOO_DEEP, is_too_deep, read_text
from airflow_batch.pipeline.linking import link
from airflow_batch.pipeline.model import Pipeline
from airflow_batch.pipeline.problems import CannotContinueError, InvalidPipelineError, Problems
from airflow_batch.pipeline.spec import PipelineSpec
from airflow_batch.pipeline.state_rules import check_state_rules
from airflow_batch.schemas import Location

MAX_INCLUDE_NESTING = 8
_MAX_DAG_ID = 250


def load_pipeline(path: str | Path) -> Pipeline:
    problems = Problems(str(path))
    try:
        text = read_text(Path(path), MAX_FILE_MB, problems)
    except CannotContinueError:
        raise InvalidPipelineError(problems.found, _dag_id(None, Path(path))) from None
    return parse_pipeline(text, path)


def parse_pipeline(text: str, path: str | Path) -> Pipeline:
    """The pipeline of this text, which is YAML if the `path` says so."""
    return _Loader(Path(path)).load(Document(text, Path(path).name))


def rebuild_pipeline(sources: Mapping[str, str], path: Path) -> Pipeline:
    """The pipeline whose `sources()` these are, without a look at the disk."""
    (file_name, text), *included = sources.items()
    return _Loader(path, dict(included)).load(Document(text, file_name))


def build_pipeline(document: dict[str, Any], path: str | Path, text: str = "") -> Pipeline:
    """A pipeline from Python data, in which a `callable` may be the handler itself."""
    problems, name = Problems(str(path)), _dag_id(document.get("name"), Path(path))
    with suppress(CannotContinueError):
        if is_too_deep(document):
            raise problems.fatal((), TOO_DEEP)
        return _Loader(Path(path)).expanded(document, name, text, problems)
    raise InvalidPipelineError(problems.found, name)


def pipeline_name(path: str | Path) -> str:
    """The DAG id of a file, valid or not."""
    try:
        text = read_text(Path(path), MAX_FILE_MB, Problems(str(path)))
    except CannotContinueError:
        text = ""
    return _dag_id(Document(text, Path(path).name).written_name(), Path(path))


class _Loader:
    """Loads one pipeline. An included file is known by its path from that pipeline's folder, and is read once."""

    def __init__(self, path: Path, pinned: Mapping[str, str] | None = None) -> None:
        self._path, self._pinned = path, pinned
        self._texts: dict[str, str] = {}
        self._included: dict[str, Pipeline | None] = {}

    def load(self, document: Document) -> Pipeline:
        problems = Problems(str(self._path))
        with suppress(CannotContinueError):
            value = document.parse(problems, PipelineSpec)
            return self.expanded(value, _dag_id(document.written_name(), self._path), document.text, problems)
        raise InvalidPipelineError(document.with_lines(problems), _dag_id(document.written_name(), self._path))

    def expanded(self, value: Any, name: str, text: str, problems: Problems) -> Pipeline:
        pipeline = link(value, name, self._path, text, problems, partial(self._include, (self._path.name,), problems))
        if self._pinned is None and not problems.found:  # A run that has pinned such a file must still open.
            check_secret_defaults(pipeline.spec, problems)
        if self._texts and not problems.found:
            pipeline = replace(expand_includes(pipeline, problems), included_texts=self._texts)
        if self._pinned is None and not problems.found:
            check_state_rules(pipeline, problems)
        if problems.found:
            raise CannotContinueError
        return pipeline

    def _include(self, chain: tuple[str, ...], problems: Problems, written: str, at: Location) -> Pipeline | None:
        """The file that the last of the `chain` includes, or None if it has problems."""
        key = posixpath.normpath(posixpath.join(posixpath.dirname(chain[-1]), written))
        if key in chain:
            cycle = " includes ".join((*chain[chain.index(key) :], key))
            problems.add(at, f"These files form a cycle: {cycle}.")
            return None
        if len(chain) > MAX_INCLUDE_NESTING:
            problems.add(at, f"Includes are nested more than {MAX_INCLUDE_NESTING} deep.")
            return None
        if key not in self._included:
            self._included[key] = self._linked((*chain, key), problems, at)
        return self._included[key]

    def _linked(self, chain: tuple[str, ...], outer: Problems, at: Location) -> Pipeline | None:
        path = Path(os.path.normpath(self._path.parent / (key := chain[-1])))
        problems = Problems(str(path))
        try:
            text = read_text(path, MAX_FILE_MB, problems) if self._pinned is None else self._pinned[key]
        except CannotContinueError:
            outer.add(at, f"{path}: {problems.found[0].message}", problems.found[0].suggestion)
            return None
        document = Document(text, key)
        self._texts[key] = document.text
        with suppress(CannotContinueError):
            include = partial(self._include, chain, problems)
            value = document.parse(problems, PipelineSpec)
            pipeline = link(value, stem_of(path), path, document.text, problems, include)
            if not problems.found:
                return pipeline
        outer.add(at, f"The included file {key} has problems.")
        outer.found += document.with_lines(problems)
        return None


def _dag_id(written: Any, path: Path) -> str:
    for name in (written, stem_of(path)):
        if isinstance(name, str):
            if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", name):
                name = re.sub(r"\W+", "-", name).strip("-").lower()
            if name:
                return name[:_MAX_DAG_ID]
    return "pipeline"
