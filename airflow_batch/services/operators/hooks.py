"""The connections and clients that outlive a record, and a hook's method as a handler."""

import inspect
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import cache, lru_cache, wraps
from typing import Any

from airflow.sdk import BaseHook, BaseOperator, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_batch.connections import RECHECK_SECONDS
from airflow_batch.errors import BatchError
from airflow_batch.formats.foreign import to_json, unpacked
from airflow_batch.services.operators.checks import CODE_ARGUMENTS, reads_data, template_in_code
from airflow_batch.services.operators.errors import classified
from airflow_batch.services.operators.logs import StageLog

_CLIENT_SECONDS = 300
"""How long an AWS client is used before it is made anew, with the connection as it is by then."""

_connections: ContextVar["Connections | None"] = ContextVar("connections", default=None)


class Connections:
    """The connections that one stage's hooks have asked for. Most hooks ask again for each call that they make."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, Connection | str]] = {}
        """Each with the time of its fetch. A missing one, which AWS hooks tolerate, is kept as its error's text."""
        self._fetching = threading.Lock()
        _redirect_hooks()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _connections.set(self)
        try:
            yield
        finally:
            _connections.reset(token)

    def get(self, conn_id: str) -> Connection:
        with self._fetching:
            fetched_at, found = self._known.get(conn_id, (None, ""))
            if fetched_at is None or time.monotonic() - fetched_at > RECHECK_SECONDS:
                try:
                    found = Connection.get(conn_id)
                except AirflowNotFoundException as error:
                    found = str(error)
                self._known[conn_id] = (time.monotonic(), found)
        if isinstance(found, str):
            raise AirflowNotFoundException(found)
        return copy(found)  # Some hooks change it.


@cache
def _redirect_hooks() -> None:
    """Has hooks ask the `Connections` that are in use, if any are. Airflow's own cache is off by default."""
    get, aget = BaseHook.get_connection, BaseHook.aget_connection

    def get_connection(cls: type, conn_id: str) -> Connection:
        return known.get(conn_id) if (known := _connections.get()) else get(conn_id)

    async def aget_connection(cls: type, conn_id: str) -> Connection:
        import asyncio

        return await (asyncio.to_thread(known.get, conn_id) if (known := _connections.get()) else aget(conn_id))

    BaseHook.get_connection = classmethod(get_connection)  # type: ignore[method-assign,assignment]
    BaseHook.aget_connection = classmethod(aget_connection)  # type: ignore[method-assign,assignment]


class AwsHooks:
    """The idle hooks of Amazon's operators, whose clients cost far more to make than a call does.

    Only these operators state all that their hook depends on. Another's hook may hold one record's arguments.
    """

    def __init__(self) -> None:
        self._idle: Callable[..., list[Any]] = lru_cache(16)(lambda *key: [])

    @contextmanager
    def lent_to(self, operator: BaseOperator) -> Iterator[None]:
        if (parameters := getattr(operator, "_hook_parameters", None)) is None or "hook" in vars(operator):
            yield
            return
        idle = self._idle(repr(parameters), time.monotonic() // _CLIENT_SECONDS)
        with suppress(IndexError):
            vars(operator)["hook"] = idle.pop()
        try:
            yield
        finally:
            if hook := vars(operator).pop("hook", None):
                idle.append(hook)


def hook_method(
    first: Any, build: Callable[[], Any], name: str, args: Mapping[str, Any] | None, logs: StageLog
) -> Callable[..., Any]:
    """A hook's method, called on a hook of the thread's own: a hook keeps its cursor or its session in itself."""
    for argument, written in args.items() if isinstance(args, Mapping) else ():
        if argument in CODE_ARGUMENTS and reads_data(written):
            raise BatchError(f"args.{argument}: {template_in_code(inspect.signature(getattr(first, name)).parameters)}")
    own, unused, connections = threading.local(), [first], Connections()

    @contextmanager
    def calling() -> Iterator[Callable[..., Any]]:
        with logs.of_record(), connections.in_use():
            try:
                if not hasattr(own, "hook"):
                    try:
                        own.hook = unused.pop()
                    except IndexError:
                        own.hook = build()
                yield getattr(own.hook, name)
            except Exception as error:
                if isinstance(meant := classified(error), ConnectionError):
                    vars(own).clear()  # Its session may be broken for good.
                raise meant  # noqa: B904

    def call(*values: Any, **keywords: Any) -> Any:
        with calling() as method:
            result = method(*values, **keywords)
        return map(provider_json, result) if isinstance(result, Iterator) else provider_json(result)

    async def call_async(*values: Any, **keywords: Any) -> Any:
        with calling() as method:
            return provider_json(await method(*values, **keywords))

    if inspect.isasyncgenfunction(original := getattr(first, name)):
        return original  # type: ignore[no-any-return]
    return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)


def provider_json(value: Any) -> Any:
    """What a provider's code has returned, as JSON. Users cannot change that code, so bytes and sets are taken too."""
    return value if value is None else to_json(unpacked(value))
