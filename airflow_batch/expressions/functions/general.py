"""Functions of any value: choices, types and conversions."""

from typing import Any

from airflow_batch.errors import LimitError
from airflow_batch.expressions.errors import ExpressionLimitError, InvalidValueError, described
from airflow_batch.expressions.functions.declaration import declare, function
from airflow_batch.values import (
    MAX_NESTING,
    NUMBERS,
    TOO_DEEP,
    LazyList,
    copy_json,
    decode,
    exact_number,
    kind_of,
    to_text,
)

declare(
    "if(test: any, then: any, otherwise: any) -> any",
    "`then` if the test is true, else `otherwise`. Only the one that is chosen is evaluated.",
    ("if(2 > 1, 'yes', 1 / 0)", "yes"),
)
declare(
    "type(value: any) -> string",
    "The name of the value's type: `null`, `boolean`, `number`, `string`, `array` or `object`.",
    ("type(1.5)", "number"),
    implementation=kind_of,
)
declare(
    "length(value: array | string | object) -> number",
    "How many items, characters or keys the value has.",
    ("length([4, 5, 6])", 3),
    ("length('né')", 2),
    inline="_len({})",
    streams=True,
)
declare(
    "to_string(value: any) -> string",
    "A string as it is, and any other value as compact JSON.",
    ("to_string([1, 'a'])", '[1,"a"]'),
    implementation=to_text,
)


@function("not_null(...values: any) -> any", ("not_null(null, 0, 1)", 0))
def not_null(*values: Any) -> Any:
    """The first value that is not null. In a template, it makes a path optional."""
    for value in values:
        if value is not None:
            return value
    return None


@function("to_array(value: any) -> array", ("to_array('a')", ["a"]), ("to_array([1, 2])", [1, 2]))
def to_array(value: Any) -> Any:
    """An array as it is, and any other value as the only item of one."""
    return value if isinstance(value, list | LazyList) else [value]


@function("to_number(value: any) -> number | null", ("to_number('19.5')", 19.5), ("to_number('n/a')", None))
def to_number(value: Any) -> Any:
    """A number as it is, or the number that a string spells. Anything else gives null."""
    if type(value) is not str:
        return value if type(value) in NUMBERS else None
    if "_" in value:
        return None
    try:
        return exact_number(value)
    except ValueError:
        return None


@function("from_json(text: string) -> any", ("""from_json('{"a": [1]}')""", {"a": [1]}))
def from_json(text: str) -> Any:
    """The value that a JSON text spells."""
    try:
        value = decode(text)
        # Copying refuses a value that is nested too deeply.
        return copy_json(value) if text.count("[") + text.count("{") > MAX_NESTING else value
    except (LimitError, RecursionError):
        raise ExpressionLimitError(f"from_json(): the value {TOO_DEEP}.") from None
    except ValueError as error:
        raise InvalidValueError(f"from_json() cannot read {described(text)}: {error}.") from None
