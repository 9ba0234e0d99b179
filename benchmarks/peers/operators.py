"""Operators that do nothing but return or wait, and a bare loop over one of them."""

import time
from datetime import timedelta

from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import BaseOperator


class Echo(BaseOperator):
    def __init__(self, *, value: int, seconds: float = 0, **kwargs) -> None:
        super().__init__(**kwargs)
        self.value, self.seconds = value, seconds

    def execute(self, context):
        if self.seconds:
            time.sleep(self.seconds)
        return self.value


class Later(Echo):
    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=self.seconds)), method_name="woken")

    def woken(self, context, event):
        return self.value


def bare(count: str) -> int:
    """Builds the operator for each record and calls it, without even the SDK's wrapper around `execute`."""
    for number in range(int(count)):
        Echo.execute.__wrapped__(Echo(task_id="echo", value=number), {})
    return int(count)
