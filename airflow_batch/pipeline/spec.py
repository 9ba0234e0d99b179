"""The keys of a pipeline file, as it is written."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from airflow_batch.components.base import Duration
from airflow_batch.retries import MAX_DELAY, RetryPolicy


def _left_out_if_absent() -> Any:
    """The default for any new key of a stage. It is not dumped, so it changes no fingerprint that has been stored."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class Retry(Spec):
    attempts: int = Field(default=3, ge=1)
    """How many calls to make at most, the first included."""
    delay: Duration = 1
    """The pause before the second attempt."""
    backoff: float = Field(default=2, ge=1)
    """Each further pause is this many times the one before."""
    max_delay: Duration | None = _left_out_if_absent()
    """The longest pause. Default: five minutes, or `delay` if that is longer."""
    on: list[str] | None = None
    """The error classes, or their bases, to retry. Default: all but those that would recur, such as a 404."""

    def policy(self) -> RetryPolicy:
        max_delay = max(MAX_DELAY, self.delay) if self.max_delay is None else self.max_delay
        return RetryPolicy(self.attempts, self.delay, self.backoff, max_delay, self.on)


class Bulk(Spec):
    size: int | None = Field(default=None, ge=1)
    """The most records in a group."""
    max_bytes: int | None = Field(default=None, ge=1)
    """The most bytes in a group, as a JSON array."""
    results: str | None = None
    """An expression over the stage's output that yields each record's new value."""
    error: str | None = None
    """An expression over one of those values. Unless it is null, that record fails with it as the message."""
    isolate: bool | None = None
    """Split a group that fails and try again, until only the records at fault fail. The default for `sql`."""


class ExpectedSchema(Spec):
    json_schema: dict[str, Any] = Field(alias="schema")
    """The JSON Schema that the value must fit."""
    of: str = "output"
    """An expression that gives the value."""


class Budget(Spec):
    limit: float = Field(ge=0, allow_inf_nan=False)
    """The most that the stage may spend in one run."""
    cost: str | None = None
    """An expression that gives what a call has cost, from its `output`. Without it, calls are counted."""


class SharedRate(Spec):
    rate: str
    """The most calls, such as "20/s". Of the stages that are sharing it, the lowest rate counts."""
    shared: str = Field(min_length=1, max_length=200)
    """A name. All stages that give it keep to the rate together, over all runs and pipelines of the work store."""


class StageSpec(Spec):
    id: str = Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=100)
    """Letters, digits, `_` and `-`."""
    component: str
    """What the stage does: `foreach`, or the name of a component."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The component's settings. Strings may hold `{{ expression }}`."""
    description: str = ""
    """Shown in the task's docs."""
    depends_on: list[str] = Field(default_factory=list)
    """Stages that must run first, besides those that this one mentions."""
    when: str | bool | None = None
    """A condition. If it is false, the stage is skipped and its output is null."""
    retry: Retry | None = None
    """Calls the stage again after an error; per record in a loop."""
    timeout: Duration | None = None
    """The longest that one call may take."""
    airflow: dict[str, Any] = Field(default_factory=dict)
    """Operator arguments, such as `pool` or `queue`. A foreach's go to its mapped tasks. Not on loop stages."""
    accept: Literal["no_failures", "only_failures", "all"] = "no_failures"
    """Which records a loop stage runs for."""
    rate_limit: str | SharedRate | None = None
    """The most calls of a loop stage over all the run's tasks, such as "10/s"; or a rate that stages share by name."""
    bulk: Bulk | None = None
    """Runs a loop stage once per group of records."""
    into: str | None = _left_out_if_absent()
    """In a loop: `record.value` stays, and gains the stage's output under this key."""
    effects: bool | None = _left_out_if_absent()
    """Whether its calls change anything outside the run. By default that is derived from its config."""
    expect: str | ExpectedSchema | list[str | ExpectedSchema] | None = _left_out_if_absent()
    """Checks of the stage's `output` and `stats`: conditions or schemas. Unless they all hold, the stage fails."""
    budget: Annotated[int, Field(ge=0)] | Budget | None = _left_out_if_absent()
    """In a loop: the most calls in one run, or the most that they may cost."""

    @property
    def rate(self) -> str | None:
        return self.rate_limit.rate if isinstance(self.rate_limit, SharedRate) else self.rate_limit


class Every(Spec):
    every: Duration
    """The time between two runs."""


class OnAssets(Spec):
    assets: list[str | dict[str, Any]] = Field(min_length=1)
    """A run starts once all of these have been updated. Text finds an asset by its name or its URI.

    An object of `Asset` arguments declares one, for an asset that no DAG updates.
    """


class Publication(Spec):
    asset: str | dict[str, Any]
    """The asset's name or URI, or an object of `Asset` arguments."""
    extra: Any = None
    """A template that gives an object: what the runs that this update starts see in `run.events`."""


class Watermark(Spec):
    initial: Any
    """`run.watermark` until a run has moved it."""
    next: Any
    """A template: the new watermark, once a run ends with no failed record. Null leaves it where it is."""
    advance_on_failures: bool = False
    """Move it even if records failed."""
    scope: Any = None
    """A template over the input. Each of its values has a watermark of its own."""


class PipelineSpec(Spec):
    json_schema: str | None = Field(default=None, alias="$schema")
    """Where an editor finds the schema of this file."""
    name: str | None = None
    """The DAG id. Default: the file's name."""
    description: str = ""
    """Shown with the DAG."""
    version: str | int | float | None = None
    """Your own label for this revision of the file."""
    tags: list[str] = Field(default_factory=list)
    """The DAG's tags."""
    input: dict[str, Any] | None = None
    """JSON Schema of the run's input. It supplies defaults and the trigger form."""
    output: dict[str, Any] | None = None
    """JSON Schema that documents the result."""
    stages: list[StageSpec] = Field(min_length=1)
    """The work. Each stage runs after those that it mentions."""
    result: Any = None
    """A template: the run's result. Default: the output of the last stage that no loop and no other key lists."""
    on_failed_records: list[str] = Field(default_factory=list)
    """Stages that run once, after all others, if the run has any failed record. They can read `run.failed`."""
    publish: list[Publication] = Field(default_factory=list)
    """The assets to update once the run has succeeded."""
    schedule: str | Every | OnAssets | None = None
    """Cron text, a preset such as `@daily`, `{"every": "15m"}` or `{"assets": [...]}`."""
    timezone: str = "UTC"
    """The zone of the schedule and its dates, such as "Europe/Paris"."""
    start_date: str | None = None
    """When the schedule starts, in ISO 8601."""
    end_date: str | None = None
    """When the schedule ends, in ISO 8601."""
    catchup: bool = False
    """Also run for each period since `start_date` that has no run yet."""
    watermark: Watermark | None = None
    """Carries a value from one run to the next, for incremental runs."""
    tasks: Literal["per_stage", "one"] = "per_stage"
    """With "one", Airflow runs the whole pipeline in a single task, on that worker's cores."""
    airflow: dict[str, Any] = Field(default_factory=dict)
    """Further DAG arguments, `default_args` among them. Callbacks are "module:name"."""
