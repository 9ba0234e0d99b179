import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar

from pydantic import Field, WithJsonSchema

from airflow_batch.components.base import HOOKS, Call, Component, DefaultsToCurrent, Placement, StageContext, Verbatim
from airflow_batch.components.handlers import (
    NAME,
    HandlerError,
    PrivateCopies,
    Rounded,
    import_named,
    not_exiting,
    restored,
)
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions import Tree, literal, references
from airflow_batch.formats.foreign import returned_json


class Python(Component):
    """Calls a Python function, or a method of a class or of an Airflow hook, sync or async.

    The output is the return value, as JSON; a generator's values stream into a list. The function gets its own copy of
    each argument. A class is built once per task, and may have lifecycle hooks; an Airflow hook is built once per
    thread. In a parallel loop, calls overlap, on threads if they are sync.
    """

    callable: Annotated[Any, Verbatim(), WithJsonSchema({"type": "string", "pattern": NAME.pattern})]
    """`"module:name"`, importable or in the pipeline's folder. It is imported only when the stage runs."""
    args: dict[str, Any] | None = None
    """Keyword arguments. Without them, `data` is the one positional argument."""
    data: Annotated[Any, DefaultsToCurrent()] = None
    """The positional argument. Outside a loop, a function that needs none is called without the default."""
    init: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for a class."""
    method: Annotated[str, Verbatim()] = "process"
    """The method of the class to call."""

    has_effects: ClassVar[bool] = True
    keeps_to_json: ClassVar[bool] = True
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "each", "component": "foreach", "config": {"items": ["hex bolt"], "loop_stages": ["tidy"]}},
            {"id": "tidy", "component": "python", "config": {"callable": "names:tidy"}},
        ],
        "files": {"names.py": "def tidy(name):\n    return name.title()\n"},
        "result": ["Hex Bolt"],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        target, method = config.get("callable", "any:thing"), cls.written(config, "method")
        if not (NAME.fullmatch(target) if isinstance(target, str) else callable(target) or hasattr(target, method)):
            yield "callable", 'This must be "module:name", such as "handlers:clean" for `clean` in handlers.py.'
        elif isinstance(target, str) and ".py:" in target and target.count(".") == 1:
            yield "callable", f'A module is named without .py: write "{target.replace(".py:", ":")}".'
        if config.get("args") is not None and "data" in config:
            yield "data", "Give either `args` or `data`."

    @classmethod
    def has_hooks(cls, config: Mapping[str, Any], folder: Path) -> bool:
        target = import_named(config["callable"], folder)
        return bool(_lifecycle_of(target, cls.written(config, "method")))

    @classmethod
    def bind(cls, context: StageContext) -> Call:
        target = import_named(context.config["callable"], context.folder)
        method = cls.written(context.config, "method")
        build = partial(_built, target, context, PrivateCopies.of if cls.keeps_to_json else dict)
        function = _function_of(handler := build(), method, context)
        if "method" in context.config and _is_airflow_hook(target):
            from airflow_batch.services.operators.hooks import hook_method
            from airflow_batch.services.operators.logs import StageLog

            logs = StageLog(context.stage_id, in_loop=context.placement.in_loop)
            function = hook_method(handler, build, method, context.config.get("args"), logs)

        if context.config.get("args") is not None:
            argument, by_keyword = context.trees["args"], True
        elif _reads_the_record(context.trees["data"]) or "data" in context.config or _needs_an_argument(function):
            argument, by_keyword = context.trees["data"], False
        else:
            argument, by_keyword = literal({}), True
        if cls.keeps_to_json:
            return Call(
                _guarded(function, by_keyword, context),
                argument,
                _guarded_hooks(handler, _lifecycle_of(handler, method)),
            )
        if by_keyword:
            raise HandlerError("`args` is not for BatchProcessor. Use functools.partial.")
        return Call(function, argument, handler)


class InMemoryPython(Python):
    """For `BatchProcessor`, whose records and results are any Python objects, and are never stored."""

    keeps_to_json: ClassVar[bool] = False


def _built(target: Any, context: StageContext, copy: Callable[[Any], Any]) -> Any:
    if "init" in context.config and not inspect.isclass(target):
        raise HandlerError(f"`init` is for a class, which {context.config['callable']} is not. Use `args`.")
    if "init" in context.config and "init" not in context.constants:
        raise HandlerError("A class is built once per task, so `init` cannot depend on the record. Use `args`.")
    if not inspect.isclass(target) or target.__module__ == "builtins":  # `int` and `str` serve as functions.
        return target
    with not_exiting():
        return target(**copy(context.constants.get("init", {})))


def _function_of(handler: Any, method: str, context: StageContext) -> Callable[..., Any]:
    named = context.config["callable"]
    if "method" in context.config and not callable(getattr(handler, method, None)):
        known = [name for name, _ in inspect.getmembers_static(handler, callable) if not name.startswith("_")]
        raise HandlerError(f"{named} has no method {method!r}. {did_you_mean(method, known)}".rstrip())
    if not callable(function := getattr(handler, method, handler)):
        raise HandlerError(f"{named} is neither a function nor a class with a `process` method. Name its `method`.")
    return function  # type: ignore[no-any-return]


def _is_airflow_hook(target: Any) -> bool:
    """Whether it is a hook or a hook's class. Airflow is not imported to find that out."""
    kind = target if inspect.isclass(target) else type(target)
    return any(base.__name__ == "BaseHook" and base.__module__.startswith("airflow.") for base in kind.__mro__)


def _lifecycle_of(handler: Any, method: str) -> list[str]:
    """The lifecycle hooks that it has. The `method` may have the name of one, and is then not called as that."""
    return [name for name in HOOKS if name != method and hasattr(handler, name)]


def _reads_the_record(data: Tree) -> bool:
    """The default `data` in a loop does, except in an included file, where it is still that file's input."""
    return any(path[:1] in (("record",), ("records",)) for path in references(data))


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False


def _guarded(function: Callable[..., Any], by_keyword: bool, context: StageContext) -> Callable[[Any], Any]:
    """`function`, kept from changing what it is given and from returning what JSON cannot hold."""
    copy_keywords, copy = PrivateCopies().of_keywords, PrivateCopies.of
    forms = (function, inspect.unwrap(function), type(function).__call__)
    is_async = any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms)

    def call(argument: Any) -> Any:
        rounded: Rounded = []
        try:
            result = function(**copy_keywords(argument, rounded)) if by_keyword else function(copy(argument, rounded))
            return (result, rounded) if is_async else checked(result, rounded)
        except SystemExit:  # Cheaper than entering the guard for every record.
            with not_exiting():
                raise

    def checked(result: Any, rounded: Rounded) -> Any:
        if type(result) is dict or not isinstance(result, Iterator):
            return restored(returned_json(result), rounded) if rounded else returned_json(result)
        writer = context.new_list()
        writer.extend(_items(result, rounded))
        return writer.finish()

    async def call_async(argument: Any) -> Any:
        result, rounded = call(argument)
        with not_exiting():
            if not isinstance(result, AsyncIterator):
                return checked(await result if inspect.isawaitable(result) else result, rounded)
            writer = context.new_list()
            async for item in result:
                writer.extend(_items([item], rounded))
            return writer.finish()

    return call_async if is_async else call


def _items(results: Iterable[Any], rounded: Rounded) -> Iterator[Any]:
    copies = map(returned_json, results)
    return (restored(item, rounded) for item in copies) if rounded else copies


def _guarded_hooks(handler: object, names: list[str]) -> SimpleNamespace:
    def with_copies(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            with not_exiting():
                return hook(*(value if isinstance(value, Exception) else PrivateCopies.of(value) for value in values))

        async def call_async(*values: Any) -> Any:
            with not_exiting():
                return await call(*values)

        return call_async if inspect.iscoroutinefunction(hook) else call

    return SimpleNamespace(**{name: with_copies(getattr(handler, name)) for name in names})
