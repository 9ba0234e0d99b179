"""The error of a stage whose `into` meets a record that can take no key."""

from typing import Any, Self

from airflow_batch.errors import BatchError
from airflow_batch.expressions.errors import described


class IntoError(BatchError):
    @classmethod
    def of(cls, key: str, value: Any) -> Self:
        return cls(f"`into` adds the key {key!r} to record.value, which must be an object, but is {described(value)}.")
