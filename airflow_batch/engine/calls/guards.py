"""Applies a stage's `expect` and the `cost` of its `budget`, and fills in its config anew for each attempt."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from airflow_batch.components.base import FILTERED_OUT, UNCHANGED, Assign, Call, Compute, Gate, Operation, Report
from airflow_batch.engine.calls.budgets import Budget
from airflow_batch.engine.messages import describe
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError, ExpectationError
from airflow_batch.expressions import Tree, evaluate, literal, references, struct
from airflow_batch.expressions.tree import Symbol, invoke, local, path
from airflow_batch.pipeline.expectations import checked
from airflow_batch.pipeline.model import Stage
from airflow_batch.values import NUMBERS, as_decimal, preview

FIRST_ATTEMPT = {"number": 1, "error": None}


@dataclass(frozen=True)
class GuardedCall(Call):
    """A call of a stage that has guards, or whose config reads `attempt`.

    Its `argument` is an object of three members, which `Attempt` takes apart. `first` is the function's argument for
    the first attempt. `again` computes the argument of a later one from `attempt`, or is null if that is the same.
    `guards` computes the stage's checks and cost from `{attempt, records}`.
    """


def bound(stage: Stage, operation: Operation, scope: Scope, evaluated: Callable[[Any], Any]) -> Operation:
    """The operation with its roots supplied, and with the stage's guards. `evaluated` carries out lazy projections."""
    first = scope.with_roots(attempt=literal(FIRST_ATTEMPT))
    checks = checks_of(stage, first) if stage.guards and not stage.spec.bulk else None
    match operation:
        case Call():
            return _bound_call(stage, operation, scope)
        case Compute(tree) if stage.spec.budget is not None or _reads_attempt(tree) or (stage.guards and not checks):
            return _bound_call(stage, Call(evaluated, tree), scope)
        # These stay within the generated loop, where they cost far less than a call.
        case Compute(tree):
            return Compute(invoke(checked, first.bind(tree), checks) if checks else first.bind(tree))
        case Assign(name, tree):
            return Assign(name, invoke(checked, first.bind(tree), checks) if checks else first.bind(tree))
        case Gate(condition) if checks:
            holds = invoke(_holds, first.bind(path("record", "value")), checks)
            return Gate(Tree("and", (first.bind(condition), holds)))
        case Gate(condition):
            return Gate(first.bind(condition))


def checks_of(stage: Stage, scope: Scope) -> Tree:
    """The bound tree of the list of a stage's checks."""
    return scope.bind(stage.guards.members["checks"]) if stage.guards else literal([])


def failed_expectation(checks: Any, output: Any, stats: Any) -> ExpectationError | None:
    """Why the outcome of a loop or a reader is not as expected, if it is not."""
    try:
        checked(output, checks, stats)
    except ExpectationError as error:
        return error
    return None


def check_report(stage: Stage, scope_of: Callable[[list[Tree | None]], Scope], report: dict[str, Any]) -> str | None:
    """Checks the outcome of a loop or a reader that is in no loop.

    If a check fails, this sets the report's output to null and returns the reason.
    """
    if stage.guards is None:
        return None
    checks = evaluate(checks_of(stage, scope_of([stage.guards])))
    if error := failed_expectation(checks, report["output"], report["stats"]):
        report["output"] = None
        return f"Stage {stage.id!r} failed: {describe(error)}"
    return None


def _holds(value: Any, checks: Any) -> bool:
    checked(value, checks)
    return True


def _reads_attempt(tree: Tree) -> bool:
    return any(each[:1] == ("attempt",) for each in references(tree))


def _bound_call(stage: Stage, call: Call, scope: Scope) -> Call:
    argument, varies = (
        scope.with_roots(attempt=literal(FIRST_ATTEMPT)).bind(call.argument),
        _reads_attempt(call.argument),
    )
    if not (varies or stage.guards):
        return replace(call, argument=argument)
    root, parts = Symbol(), {"first": argument, "again": literal(None), "guards": literal(None)}
    if varies:
        parts["again"] = Tree("quote", (scope.with_roots(attempt=local(root)).bind(call.argument),), binds=(root,))
    if stage.guards:
        roots = {name: path(name, start=root) for name in ("attempt", "records")}
        parts["guards"] = Tree("quote", (scope.with_roots(**roots).bind(stage.guards),), binds=(root,))
    return replace(GuardedCall(**vars(call)), argument=struct(parts))


class Attempt:
    """One attempt at a `GuardedCall`. `argument` is what its function is to be given."""

    def __init__(
        self, call: Call, given: Any, attempt: dict[str, Any], records: list[Any] | None, budget: Budget | None
    ) -> None:
        is_group = call.per_record and records is not None
        parts = given if is_group else [given]
        is_same = attempt["number"] == 1 or parts[0]["again"] is None
        arguments = [each["first"] if is_same else each["again"](attempt) for each in parts]
        self.argument = arguments if is_group else arguments[0]
        guards = parts[0]["guards"]({"attempt": attempt, "records": records}) if parts[0]["guards"] else {}
        self._checks, self._cost, self._budget = guards.get("checks", ()), guards.get("cost"), budget
        self._has_parts = False

    def check_part(self, output: Any) -> None:
        """Checks and charges one page or poll. The call's whole result is then not checked again."""
        self._has_parts = True
        self._check(output, None)

    def check_result(self, result: Any) -> None:
        if isinstance(result, Report) and not self._has_parts:
            self._check(result.output, result.stats)
        elif result is not FILTERED_OUT and not self._has_parts:
            self._check(None if result is UNCHANGED else result, None)

    def charge(self, output: Any, stats: Any = None) -> str | None:
        """Adds what an answer has cost. If that cannot be told, it returns why."""
        if not (self._cost and self._budget):
            return None
        try:
            cost = self._cost({"output": output, "stats": stats})
        except BatchError as error:
            return f"cannot be evaluated: {str(error).removesuffix('.')}"
        if type(cost) not in NUMBERS or cost < 0:
            return f"is {preview(cost)}, and not a number from 0 up"
        self._budget.charge(as_decimal(cost))
        return None

    def _check(self, output: Any, stats: Any) -> None:
        problem = self.charge(output, stats)
        checked(output, self._checks, stats)
        # An answer that is not as expected may well state no cost. Where a good one does not, the budget is blind.
        if problem and self._budget:
            self._budget.refuse(
                f"cannot keep to its budget, as a call's `cost` {problem}. Correct it and redrive; where an answer "
                f"may state no cost, use not_null(..., 0). See docs/guards.md#budgets. "
                f"The output was {preview(output, 400)}"
            )


current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)
"""The attempt that the current coroutine is making. A component has its pages and polls checked through it."""


def check_part(output: Any) -> None:
    if attempt := current_attempt.get():
        attempt.check_part(output)


def charge(output: Any) -> None:
    if attempt := current_attempt.get():
        attempt.charge(output)
