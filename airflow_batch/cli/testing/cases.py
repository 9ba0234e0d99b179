"""A test file: its keys, and the mistakes that can be found in it before anything runs."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from airflow_batch.cli.testing.stages import all_stages
from airflow_batch.cli.times import schedule_at
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions import ExpressionError, Tree, parse_condition, parse_template, references
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, Pipeline
from airflow_batch.pipeline.discovery import SUFFIXES, TEST_SUFFIXES, stem_of
from airflow_batch.pipeline.documents import Document
from airflow_batch.pipeline.json_text import MAX_FILE_MB, read_text
from airflow_batch.pipeline.problems import CannotContinueError, Problems
from airflow_batch.pipeline.shapes import check_shape
from airflow_batch.pipeline.spec import Spec
from airflow_batch.schemas import Location

_STAGE_ROOTS = ("input", "run", "var", "stages", "context", "record", "records", "attempt")
_RUN_ROOTS = ("result", "stages", "calls", "input", "watermark")

_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Mock(Spec):
    when: str | None = None
    output: Any = None
    error: str | None = None
    error_type: str = Field(default="MockError", pattern=r"^[A-Za-z_]\w*$")
    times: int | None = Field(default=None, ge=1)

    def condition(self) -> Tree:
        return parse_condition(self.when or "true", roots=["config"])


class Expectation(Spec):
    result: Any = None
    that: Annotated[list[str], _ONE_OR_MANY] = Field(default_factory=list)
    error: str | None = None
    files: dict[str, list[str] | None] = Field(default_factory=dict)


class Case(Spec):
    name: str = Field(min_length=1)
    input: dict[str, Any] = Field(default_factory=dict)
    mocks: dict[str, Annotated[list[Mock], _ONE_OR_MANY]] = Field(default_factory=dict)
    vars: dict[str, str] = Field(default_factory=dict)
    watermark: Any = None
    logical_date: str | None = None
    events: list[dict[str, Any]] = Field(default_factory=list)
    expect: Expectation = Field(default_factory=Expectation)


class CaseFile(Spec):
    tests: list[Case] = Field(min_length=1)


def file_beside(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The test file of a pipeline, or the pipeline of a test file."""
    stem = stem_of(path, (*SUFFIXES, *TEST_SUFFIXES))
    return next((file for suffix in suffixes if (file := path.with_name(stem + suffix)).is_file()), None)


def load_cases(path: Path, pipeline: Pipeline) -> list[Case]:
    """Raises `InvalidPipelineError` with all the file's problems."""
    problems, document = Problems(str(path)), None
    with suppress(CannotContinueError):
        document = Document(read_text(path, MAX_FILE_MB, problems), path.name)
        if not isinstance(value := document.parse(problems, CaseFile), dict):
            raise problems.fatal((), "A test file must be an object.", 'Write {"tests": [...]}.')
        check_shape(CaseFile, value, (), problems)
        cases = [] if problems.found else CaseFile.model_validate(value).tests
        for index, case in enumerate(cases):
            if any(case.name == earlier.name for earlier in cases[:index]):
                problems.add(("tests", index, "name"), f"An earlier test is called {case.name!r} too.", "Rename one.")
            _check(case, pipeline, ("tests", index), problems)
        if not problems.found:
            return cases
    raise InvalidPipelineError(document.with_lines(problems) if document else problems.found, pipeline.name)


def _check(case: Case, pipeline: Pipeline, at: Location, problems: Problems) -> None:
    stages = {stage.id: stage for stage in all_stages(pipeline)}
    check = partial(_check_text, problems=problems)
    for stage_id, mocks in case.mocks.items():
        if stage_id not in stages:
            problems.unknown((*at, "mocks", stage_id), "stage", stage_id, stages)
        elif stages[stage_id].loop_stages:
            problems.add((*at, "mocks", stage_id), "A loop makes no call of its own.", "Mock its stages.")
        for index, mock in enumerate(mocks):
            place = (*at, "mocks", stage_id, index)
            if mock.error is not None and "output" in mock.model_fields_set:
                problems.add(place, "A mock gives either an output or an error.")
            check(mock.condition, (*place, "when"), (*_STAGE_ROOTS, "config"), {"stages": stages})
            check(partial(parse_template, mock.output), (*place, "output"), _STAGE_ROOTS, {"stages": stages})
    for index, text in enumerate(case.expect.that):
        members = {"stages": pipeline.stages, "calls": case.mocks}
        check(partial(parse_condition, text), (*at, "expect", "that", index), _RUN_ROOTS, members)
    for name in case.vars.keys() - pipeline.variables.keys():
        message = f"The pipeline reads no Variable {name!r}."
        problems.add((*at, "vars", name), message, did_you_mean(name, pipeline.variables))
    if "watermark" in case.model_fields_set and pipeline.spec.watermark is None:
        problems.add((*at, "watermark"), "The pipeline has no watermark.")
    if case.expect.error is not None and "result" in case.expect.model_fields_set:
        problems.add((*at, "expect"), "A run that fails has no result.", "Expect either `result` or `error`.")
    for key, (date, events) in {"logical_date": (case.logical_date, []), "events": (None, case.events)}.items():
        try:
            schedule_at(date, pipeline, events)
        except InvalidInputError as error:
            problems.add((*at, key), str(error))


def _check_text(
    parse: Callable[[], Tree],
    at: Location,
    roots: Collection[str],
    members: dict[str, Any],
    problems: Problems,
) -> None:
    """A name that does not exist would be null, and could so make a test pass that checks nothing."""
    try:
        paths = list(references(parse()))
    except ExpressionError as error:
        problems.add(at, str(error))
        return
    for root, *rest in filter(None, paths):
        if root not in roots:
            problems.unknown(at, "root", root, roots)
        elif rest and rest[0] not in members.get(root, rest):
            problems.unknown(at, "mocked stage" if root == "calls" else "stage", rest[0], members[root])
