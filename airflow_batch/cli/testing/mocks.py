"""Puts a test's mocks in the place of stages' calls."""

import builtins
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from airflow_batch.cli.testing.cases import Mock
from airflow_batch.cli.testing.stages import given_config
from airflow_batch.components.base import UNCHANGED, Call, Report
from airflow_batch.engine.observer import StandIn
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, is_true, literal, parse_template, quote, struct
from airflow_batch.pipeline import Stage
from airflow_batch.stats import Counts
from airflow_batch.values import copy_json, decode, encode, preview


class UnmockedError(BatchError):
    """A stage was called, and no mock answers for it."""


class Mocks:
    """The mocks of one test, with the calls that they have answered."""

    def __init__(self, by_stage: Mapping[str, list[Mock]], on_call: Callable[[Stage, Any], None] | None = None) -> None:
        self._by_stage, self._on_call = by_stage, on_call
        self._uses = Counter[tuple[str, int]]()
        self.calls: dict[str, list[Any]] = {stage_id: [] for stage_id in by_stage}
        """The configs that each mocked stage was given."""
        self.unanswered: list[str] = []
        """What went wrong for want of a mock. That must fail a test even if its loop tolerates failures."""

    def covers(self, stage: Stage) -> bool:
        return stage.id in self._by_stage or not self._by_stage.keys().isdisjoint(stage.included_by)

    def mocked(self, stage: Stage) -> StandIn:
        """The stand-in for a stage that the mocks cover. A stage of an include that is mocked whole is skipped."""
        if not self._by_stage.keys().isdisjoint(stage.included_by):
            return StandIn(lambda context: Call(str, literal(None)), is_skipped=True)
        mocks = self._by_stage[stage.id]
        answers = (struct({"when": quote(m.condition()), "output": quote(parse_template(m.output))}) for m in mocks)
        argument = struct({"config": given_config(stage), "answers": Tree("list", tuple(answers))})
        per_record = stage.placement.bulk and stage.component.bulk_per_record

        def call(given: Any) -> Any:
            group = given if per_record else [given]
            configs = [decode(encode(each["config"])) for each in group]
            self.calls[stage.id] += configs
            if self._on_call:
                self._on_call(stage, configs if per_record else configs[0])
            outputs = [
                self._answer(stage, config, each["answers"]) for config, each in zip(configs, group, strict=True)
            ]
            if not per_record or all(output is UNCHANGED for output in outputs):
                return reported(stage, outputs[0])
            return [None if output is UNCHANGED else output for output in outputs]

        return StandIn(lambda context: Call(call, argument, per_record=per_record), reads=[argument], is_paced=False)

    def refusing(self, stage: Stage) -> StandIn:
        """The stand-in for a stage that has no mock, and that must not be called."""

        def call(argument: Any) -> Any:
            raise self.refusal(f"Stage {stage.id!r} reaches another system, and has no mock.")

        return StandIn(lambda context: Call(call, literal(None)), is_paced=False)

    def refusal(self, message: str) -> UnmockedError:
        self.unanswered.append(message)
        return UnmockedError(message)

    def _answer(self, stage: Stage, config: Any, answers: list[dict[str, Any]]) -> Any:
        for index, (mock, answer) in enumerate(zip(self._by_stage[stage.id], answers, strict=True)):
            try:
                if self._uses[stage.id, index] == mock.times or not is_true(answer["when"]({"config": config})):
                    continue
                output = copy_json(answer["output"](None))
            except BatchError as error:
                raise self.refusal(f"Mock {index} of stage {stage.id!r} failed: {error}") from None
            self._uses[stage.id, index] += 1
            if mock.error is not None:
                raise _error_class(mock.error_type)(mock.error)
            return output if "output" in mock.model_fields_set else UNCHANGED
        raise self.refusal(f"No mock of stage {stage.id!r} answers the call {preview(config, 300)}")


def reported(stage: Stage, output: Any) -> Any:
    """What a call returns for this output: a stage that counts its records must report those too."""
    if stage.reports == ("output",):
        return output
    count = len(output) if isinstance(output, list) else 0
    return Report(None if output is UNCHANGED else output, Counts(count).stats(count, 0), [])


def _error_class(name: str) -> type[Exception]:
    """An error class with a mock's `error_type` as its name. It is transient if Python's class of that name is."""
    own = getattr(builtins, name, None)
    is_transient = isinstance(own, type) and issubclass(own, ConnectionError | TimeoutError)
    return type(name, (BatchError, own) if is_transient else (BatchError,), {})  # type: ignore[arg-type]
