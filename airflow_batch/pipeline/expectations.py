"""What a stage's `expect` does: each of its checks holds, or says why not."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_batch.errors import BatchError, ExpectationError
from airflow_batch.expressions import is_true
from airflow_batch.schemas import Schema, describe
from airflow_batch.values import LazyList, preview

Roots = Mapping[str, Any]
"""A stage's `output` and, if it has any, its `stats`."""
Reader = Callable[[Roots], Any]
Check = Callable[[Roots], None]
"""Raises `ExpectationError` unless the outcome is as expected."""

_SHORT_LIST = 5


@dataclass(frozen=True, eq=False)
class Expectation:
    """One check as it is written: a condition, or a `schema` for the value of an expression."""

    text: str
    paths: tuple[str, ...]
    """The paths that the expression reads."""
    schema: Schema | None = None

    def bound(self, value_of: Reader, *readers: Reader) -> Check:
        """The check for one record. The `readers` give the values of `paths`, and then a comparison's two sides."""

        def check(roots: Roots) -> None:
            try:
                value = value_of(roots)
                if self.schema.accepts(value) if self.schema else is_true(value):
                    return
            except BatchError as error:
                verdict = f"cannot be evaluated: {str(error).removesuffix('.')}"
            else:
                if self.schema:
                    reasons = "; ".join(describe(self.schema.violations(value)))
                    raise ExpectationError(f"`{self.text}` does not fit the expected schema: {reasons}.")
                verdict = "does not hold"
                if sides := readers[len(self.paths) :]:
                    verdict += f", as it compares {' with '.join(_shown(side, roots) for side in sides)}"
            read = ", ".join(f"{path} = {_shown(each, roots)}" for path, each in zip(self.paths, readers, strict=False))
            raise ExpectationError(f"The expectation `{self.text}` {verdict}." + (read and f" It read {read}."))

        return check


def checked(output: Any, checks: Iterable[Check], stats: Any = None) -> Any:
    """`output`, if all the checks hold."""
    roots = {"output": output, "stats": stats}
    for check in checks:
        check(roots)
    return output


def _shown(reader: Reader, roots: Roots) -> str:
    try:
        value = reader(roots)
    except BatchError:
        return "nothing"
    if isinstance(value, list | LazyList) and len(value) > _SHORT_LIST:
        return f"a list of {len(value):,} items"
    return preview(value, 200)
