"""Values on their way into and out of XCom."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import XComNotFound

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.formats.foreign import to_json
from airflow_batch.operators.compat import PlainXComArg
from airflow_batch.values import LazyList, indented, may_have_long_numbers
from airflow_batch.xcom import MARK, exact_xcom, readable_xcom, resolve

RETURN_KEY = "return_value"
EXACT_KEY = "exact_value"
"""The database may reorder the keys in a plain XCom, so our operators hand each other this one."""
_MAX_LOGGED_LINES = 500


class PushesExactValue:
    """Marks an operator that pushes `EXACT_KEY`."""


def publish(task: BaseOperator, context: Context, exact: dict[str, Any], *, with_exact: bool = False) -> Any:
    """What a task should return for the value that `exact` stands for."""
    readable = readable_xcom(exact)
    if task.do_xcom_push:
        if with_exact or may_have_long_numbers(exact.get("json", "").encode()):
            context["ti"].xcom_push(EXACT_KEY, exact)
        if readable is None:  # Airflow would push nothing, and a mapped task's later results would move up.
            context["ti"].xcom_push(RETURN_KEY, None)
    return readable


def publish_result(task: BaseOperator, context: Context, run: StoredRun, result: Any) -> Any:
    """As `publish`, for a run's result, which the log shows too."""
    exact = exact_xcom(result, run.store, run.result_folder)
    if exact[MARK] == "json":
        text = indented(exact["json"].encode()).decode()
        task.log.info("The result:\n%s", text if text.count("\n") < _MAX_LOGGED_LINES else exact["json"])
    else:
        task.log.info("The result is too large to show. The Batch tab has it whole. It begins: %s", exact["preview"])
    return publish(task, context, exact)


class _ExactOutput(PlainXComArg):
    def resolve(self, context: Mapping[str, Any]) -> Any:
        try:
            return super().resolve(context)
        except XComNotFound:  # Its task was skipped, and the plain output would be None too.
            return None


def exactly(argument: Any) -> Any:
    """An operator's argument, in which the outputs of our operators are rewired to their exact values."""
    if type(argument) is dict:
        return {key: exactly(member) for key, member in argument.items()}
    if type(argument) is list:
        return list(map(exactly, argument))
    if isinstance(argument, PlainXComArg) and argument.key == RETURN_KEY:
        kind = getattr(argument.operator, "operator_class", type(argument.operator))  # A mapped task stands for one.
        if issubclass(kind, PushesExactValue):
            return _ExactOutput(argument.operator, EXACT_KEY)
    return argument


def received(value: Any) -> Any:
    """What other tasks pushed, as a JSON value. There may be references anywhere in it."""
    kind = type(value)
    if kind is int or kind is bool or value is None or isinstance(value, LazyList):
        return value
    if isinstance(value, dict):
        return resolve(value) if MARK in value else {str(key): received(member) for key, member in value.items()}
    if kind is tuple and value[:1] == (MARK,):  # `expand` takes a reference for a dict, and maps over its entries.
        raise BatchError(
            "This task was expanded over a reference: the list is too large for XCom, or holds what XCom cannot. "
            "Use ForEachOperator.over for it. See docs/python.md."
        )
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(received, value[:]))  # Of a mapped task's XComs, a slice takes one request and a loop one each.
    return to_json(value)
