"""What a component is: a config model that binds itself to one of a few kinds of operation."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Protocol, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema

from airflow_batch.columns import Columns
from airflow_batch.durations import seconds
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree
from airflow_batch.expressions.errors import described
from airflow_batch.store import Store
from airflow_batch.values import LazyList, copy_json, preview


class _Unchanged(Enum):
    UNCHANGED = "unchanged"


UNCHANGED: Final = _Unchanged.UNCHANGED
"""What a call returns to leave `record.value` alone. The stage's own output is then null."""


class _FilteredOut(Enum):
    FILTERED_OUT = "filtered out"


FILTERED_OUT: Final = _FilteredOut.FILTERED_OUT
"""What a call that `filters` returns to have its record leave the loop as filtered."""


HOOKS: Final = ("prepare", "on_success", "on_failure", "on_batch_pause", "on_batch_end", "clean")
"""A handler's lifecycle."""


# How a config field's text is read. A field without one of these marks is a template.


@dataclass(frozen=True)
class Verbatim:
    """The field names code or structure, so it is never a template."""


@dataclass(frozen=True)
class Expression:
    """The field (or each string within it) is an expression. A call receives it as an `expressions.Formula`.

    With `roots`, it is a condition: it sees the stage's roots and these. Otherwise the component supplies its root.
    """

    roots: tuple[str, ...] | None = None
    parse: Callable[[str], Tree] | None = None
    """Reads a text that is not an ordinary expression, such as an aggregate's metric."""
    fields: tuple[str, ...] = ()
    """All the keys of the root that the component supplies, if they are known. The likeliest is last."""


@dataclass(frozen=True)
class Joined:
    """A template whose values must stay values. `join` gets each piece of the text, and whether it is a value."""

    join: Callable[[list[tuple[Any, bool]]], Any]
    roots: tuple[str, ...] = ()
    """Further roots, such as `item`. A template that reads one stays as written in the argument, and the component
    fills it in from `StageContext.trees`."""


@dataclass(frozen=True)
class DefaultsToCurrent:
    """If absent: `record.value` in a loop, else the output of the only `depends_on`, else the input."""


def _not_negative(duration: object) -> float:
    if (length := seconds(duration)) < 0:
        raise ValueError("a duration cannot be negative")
    return length


def _listed(value: Any) -> Any:
    if not isinstance(value, list | LazyList):
        raise ValueError(f"must be a list, but is {described(value)}")
    return value


Duration = Annotated[float, BeforeValidator(_not_negative), WithJsonSchema({"type": ["number", "string"]})]
Items = Annotated[Any, AfterValidator(_listed), WithJsonSchema({"type": "array"})]
"""A `list` or a `LazyList`."""


# The operations. Their trees are unbound: the engine binds them to the stage's roots.


@dataclass(frozen=True)
class Compute:
    """The stage's output is the value of `tree`."""

    tree: Tree


@dataclass(frozen=True)
class Gate:
    """A record for which `condition` is false leaves the loop as filtered."""

    condition: Tree


@dataclass(frozen=True)
class Assign:
    """Sets one of the loop's variables."""

    name: str
    value: Tree


@dataclass(frozen=True)
class Call:
    """The stage's output is `function(argument)`, sync or async: a JSON value, `UNCHANGED` or a `Report`.

    The argument is shared with other stages and must not be changed. In a parallel loop, calls overlap.
    """

    function: Callable[[Any], Any]
    argument: Tree
    handler: object = None
    """Has any of the lifecycle hooks, from `prepare` to `clean`."""
    per_record: bool = False
    """With `bulk`, `argument` is evaluated for each record, and `function` gets the list of them."""
    filters: bool = False
    """The function may return `FILTERED_OUT`. That is for a stage in a loop, without `bulk`."""


Operation = Compute | Gate | Assign | Call


@dataclass(frozen=True)
class Report:
    """An output together with what `stages.ID.stats`, `.failures` and `.variables` hold."""

    output: Any
    stats: dict[str, Any] | None = None
    failures: list[Any] | LazyList | None = None
    variables: dict[str, Any] | None = None


class ListWriter(Protocol):
    """Builds a list of any length, which moves to the work store once it is large."""

    def extend(self, items: Iterable[Any]) -> None: ...

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        """Adds `count` items that are JSON Lines already. `short_numbers` promises that floats hold all numbers."""

    def finish(self, columns: Columns | None = None) -> list[Any] | LazyList:
        """The list. Outside a loop, it remembers the `columns`."""


@dataclass(frozen=True)
class Traits:
    """What the engine must know of a stage's calls, each derived from the stage's config."""

    effects: bool = False
    """A call changes something outside the run. So its successes are flushed to the disk, and are never repeated."""
    idempotent: bool = False
    """Two calls have the effects of one. So a call whose fate is unknown may be made again."""
    waits: bool = False
    """A call waits for another system or for the user's code. So it is slow, and may fail and later succeed."""
    appends: bool = False
    """A call adds to what is there, and knows from its `StageState` alone what it has added before."""
    runs_user_code: bool = False
    """A call may kill its process, so the command line makes it in a process apart."""


@dataclass(frozen=True)
class Placement:
    """Where a stage stands in its pipeline."""

    in_loop: bool = False
    bulk: bool = False


@dataclass(frozen=True)
class StageState:
    """A folder of the work store for what a stage must know of its earlier attempts in this run.

    Its name is the same through retries, resumes and redrives, and is new for each run and after a restart.
    """

    store: Store
    folder: str


class Pace(Protocol):
    """Waits for a turn under the stage's `rate_limit`, for a further request within one call.

    The request counts against the stage's `budget`, unless it is not `is_new`: it has had a turn, which has lapsed.
    """

    def __call__(self, is_new: bool = True, /) -> Awaitable[None]: ...


async def _unpaced(is_new: bool = True, /) -> None:
    pass


@dataclass(frozen=True)
class StageContext:
    """What a component knows of its stage, in one task."""

    stage_id: str
    folder: Path
    """Where relative paths start."""
    placement: Placement
    config: Mapping[str, Any]
    """As written."""
    trees: Mapping[str, Tree]
    """Each given field, and each that `DefaultsToCurrent`, parsed as its mark says."""
    argument: Tree
    """Evaluates to the whole config, with templates filled in and expressions as formulas."""
    new_list: Callable[[], ListWriter]
    pace: Pace = _unpaced
    expects: bool = False
    """Whether the stage has `expect`, which takes the place of a component's own guesses at what is a failure."""
    check: Callable[[Any], None] = lambda output: None
    """Applies `expect` and the budget's `cost` to a part of a call's output, such as a page, in place of the whole."""
    charge: Callable[[Any], None] = lambda output: None
    """Adds the cost of an answer that is not the call's output, such as that of a poll."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The values of the fields that are the same for every record."""
    concurrency: int = 1
    """The most calls that this task has in flight at once."""
    timeout: float | None = None
    """The stage's `timeout`. The engine enforces it; a component may use it to stop work that was given up."""
    traits: Traits = Traits()
    """The traits of its config, with the stage's own `effects` if it has that key."""
    state: StageState | None = None
    """Given to a stage that runs outside any loop in a pipeline's run."""
    left_out: int = 0
    """Outside a loop, how many records the stages before this one have left out as failed. Its lists may lack them."""
    as_of: str | None = None
    """Outside a loop, the time that the run's data stands for: the end of its data interval, or else its start."""
    progress: Callable[[int, int | None], None] = lambda done, total: None
    """Outside a loop, shows people how many records are done, and of how many if that is known."""


class Component(BaseModel):
    """A kind of stage. Its fields are the stage's config, and its docstring and `example` are its manual.

    Most define `run`. One that keeps state between records, or that can be compiled, overrides `bind` instead.
    """

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    example: ClassVar[dict[str, Any]] = {}
    """`stages` that show it at work and their `result`, with the `input` and `files` that they need."""
    has_effects: ClassVar[bool] = False
    """Running it twice differs from running it once. Where that depends on the config, override `traits` instead."""
    runner: ClassVar[str | type] = "airflow_batch.engine.stages.single:SingleRunner"
    """The `StageRunner` that splits, runs and collects it outside a loop: the class, or its `"module:name"`."""
    allowed: ClassVar[Literal["anywhere", "in_loops", "outside_loops"]] = "anywhere"
    compiles: ClassVar[bool] = False
    """It binds to an expression tree and to nothing else, so the engine may bind it early to look at the tree."""
    isolates: ClassVar[bool] = False
    """The default of `bulk.isolate`."""
    takes_bulk: ClassVar[bool] = True
    """Whether a stage of this kind may have `bulk`."""
    variable_field: ClassVar[str | None] = None
    """The field that names the loop variable which it sets, if it binds to an `Assign`."""
    bulk_per_record: ClassVar[bool] = False
    """With `bulk`, its config is evaluated for each record (see `Call.per_record`)."""
    reports: ClassVar[tuple[str, ...]] = ("output",)
    """What `stages.ID` holds."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        """The mistakes in a config, as written, that its fields' types do not catch: each a field and a message."""
        return iter(())

    @classmethod
    def import_problems(cls, config: Mapping[str, Any], folder: Path) -> Iterator[tuple[str, str]]:
        """Like `problems`, but it may import code. It is asked by `validate` and as a run starts, never by a parse."""
        return iter(())

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        """The traits of a config as written. Where a template hides the answer, assume that there are effects."""
        return Traits(effects=cls.has_effects, waits=cls.has_effects, runs_user_code=cls.has_effects)

    @classmethod
    def whole_lists(cls, config: Mapping[str, Any]) -> dict[str, str]:
        """The fields whose list it takes for the whole truth, each with the setting that removes what it lacks."""
        return {}

    @classmethod
    def leaves_value(cls, config: Mapping[str, Any]) -> bool:
        """Whether, in a loop, it surely leaves `record.value` as it is, so that a table's rows keep their columns."""
        return False

    @classmethod
    def written(cls, config: Mapping[str, Any], name: str) -> Any:
        """A field as the file has it, or else its default. That is its value if the field cannot be a template."""
        if name in config:
            return config[name]
        field: Any = cls.model_fields[name]  # Its own `get_default` inspects a factory's signature on every call.
        return field.default_factory() if field.default_factory else None if field.is_required() else field.default

    @classmethod
    def has_hooks(cls, config: Mapping[str, Any], folder: Path) -> bool:
        """Whether the stage has lifecycle hooks of the user's, which make a task for each item a poor choice."""
        return False

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        """Called once per task, on the main thread, before the first record."""

        def run(config: Mapping[str, Any]) -> Any:
            return _checked(cls.parse(config).run(context))

        async def run_async(config: Mapping[str, Any]) -> Any:
            return _checked(await cls.parse(config).run(context))

        return Call(run_async if iscoroutinefunction(cls.run) else run, context.argument)

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """The model of a config whose templates have been filled in."""
        return parse_config(cls, config)

    def run(self, context: StageContext) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define run or bind")


def _checked(output: Any) -> Any:
    if isinstance(output, Report):
        return Report(*map(copy_json, (output.output, output.stats, output.failures, output.variables)))
    return output if output is UNCHANGED else copy_json(output)


class ConfigError(BatchError):
    """A template gave a config field a value that it cannot take."""


_Model = TypeVar("_Model", bound=BaseModel)


def parse_config(model: type[_Model], config: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if problem["type"] != "value_error":
            message += f", but is {preview(problem['input'])}"
        raise ConfigError(f"{'.'.join(map(str, problem['loc'])) or 'config'}: {message}") from None
