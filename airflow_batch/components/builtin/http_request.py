"""The `http_request` component."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from airflow_batch.components.base import (
    Call,
    Component,
    Duration,
    Expression,
    Joined,
    Operation,
    Placement,
    StageContext,
    Traits,
    Verbatim,
)
from airflow_batch.expressions import ExpressionError, Tree, parse_expression, references
from airflow_batch.expressions.tree import ROOT, unquote
from airflow_batch.formats.paths import join_path
from airflow_batch.services.http.errors import HttpRequestError
from airflow_batch.services.http.urls import Url, is_absolute, join_url

Method = Annotated[
    Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]
_RESPONSE = ("status_code", "headers", "body")


class Paginate(BaseModel):
    model_config = Component.model_config

    items: str
    """An expression over `{status_code, headers, body}` that yields the page's items."""
    next: str
    """An expression that yields the next page's URL, a Link header, an object, or null on the last page. It also sees
    `request` (`url`, `params`, `body`), `page` (the pages read so far) and `count` (the items so far)."""
    in_: Annotated[Literal["params", "body"], Verbatim()] = Field("params", alias="in")
    """Where an object from `next` goes: into the query, or merged into the body at any depth."""


class HttpRequest(Component):
    """Calls an HTTP API.

    The output is `{status_code, headers, body}`, with header names in lower case and a JSON body parsed. With
    `paginate`, it is one list of the items of all pages.

    docs/http.md has the rules for logins, errors, retries and servers that push back.
    """

    url: Annotated[str, Joined(join_url)] = ""
    """The URL or, with `conn_id`, a path below the connection's. Values within it are percent-encoded."""
    conn_id: str | None = None
    """An Airflow HTTP connection, which supplies the host and a basic, bearer or OAuth login."""
    method: Method | None = None
    """Default: GET, or POST if the config has a `body` or `files`."""
    headers: dict[str, Any] = Field(default_factory=dict)
    """Further headers. One that is null is left out."""
    params: dict[str, Any] = Field(default_factory=dict)
    """The query's parameters. A list repeats its name, and null is left out."""
    body: Any = None
    """Sent as JSON, unless there are `files` or a `Content-Type` header says otherwise."""
    files: Annotated[dict[str, str | list[str]], Joined(join_path)] = Field(default_factory=dict)
    """A multipart upload: each field's name, and the path or paths of its files. `body` gives the other fields."""
    timeout: Annotated[Duration, Field(gt=0)] | None = None
    """The longest that one request may take, or the longest silence while a file is sent or saved. Default: the
    connection's or 30 seconds, or the stage's own `timeout` if that is longer."""
    ok_statuses: list[Annotated[int, Field(ge=100, le=599)]] = Field(default_factory=list)
    """Statuses besides 2xx that are not errors."""
    paginate: Annotated[Paginate | None, Expression(fields=("request", "page", "count", *_RESPONSE))] = None
    """Reads page after page: `items` finds each page's items, and `next` the page after it."""
    until: Annotated[str | None, Expression(fields=_RESPONSE)] = None
    """A condition over `{status_code, headers, body}`. The request is repeated until it holds."""
    every: Annotated[Duration, Field(gt=0)] = 5
    """The pause between those requests."""
    give_up_after: Duration = 3600
    """How long to wait for `until` before the call fails."""
    save_to: Annotated[Annotated[str, Field(min_length=1)] | None, Joined(join_path)] = None
    """A path or URL to which the body is streamed, whole or not at all. The output's `body` is `{path, size}`."""
    max_download_mb: Annotated[int, Field(gt=0)] = 51_200
    """The largest body that `save_to` takes."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "orders",
                "component": "http_request",
                "config": {
                    "conn_id": "shop_api",
                    "url": "/customers/{{ input.customer }}/orders",
                    "params": {"status": "open"},
                    "paginate": {"items": "body.orders", "next": "{cursor: body.next_cursor}"},
                },
            }
        ],
        "input": {"customer": "C-17"},
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        yield from _url_problems(config)
        given = {name for name, value in config.items() if value is not None}
        for name, needed in (("every", "until"), ("give_up_after", "until"), ("max_download_mb", "save_to")):
            if name in given and needed not in given:
                yield name, f"`{name}` has no effect without `{needed}`."
        if isinstance(paginate := config.get("paginate"), dict):
            for name in sorted(given & {"files", "save_to"}):
                yield name, f"`{name}` cannot be used together with `paginate`."
            if paginate.get("in") == "body" and "body" not in given:
                yield "paginate", 'With "in": "body", give the first page\'s `body`, even if that is {}.'
        if "save_to" in given and isinstance(until := config.get("until"), str):
            with suppress(ExpressionError):  # It is reported where the field is parsed.
                if any(path[:1] == ("body",) for path in _paths(parse_expression(until))):
                    yield "until", "With `save_to`, `until` cannot read the body. Poll in a stage before this one."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        method = str(config.get("method") or _default_method(config)).upper()
        headers = config.get("headers")
        sends_key = isinstance(headers, dict) and "idempotency-key" in map(str.lower, headers)
        only_reads, saves = method in ("GET", "HEAD", "OPTIONS"), config.get("save_to") is not None
        idempotent = sends_key or method in ("PUT", "DELETE") or (saves and only_reads)
        return Traits(effects=saves or not only_reads, idempotent=idempotent, waits=True)

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        import asyncio

        from airflow_batch.formats.files import locate
        from airflow_batch.services.http.client import Client, Guards
        from airflow_batch.services.http.download import Download
        from airflow_batch.services.http.formulas import ResponseFormula
        from airflow_batch.services.http.messages import Request
        from airflow_batch.services.http.multipart import files_to_upload
        from airflow_batch.services.http.pages import Pages, Paging
        from airflow_batch.services.http.polling import Polling

        client = Client(context.pace, context.timeout, Guards(context.expects, context.check, context.charge))
        if isinstance(conn_id := context.constants.get("conn_id"), str):
            client.endpoint(conn_id)
        default_method, paths = _default_method(context.config), _paths_by_expression(context)
        reads_text = "items" in paths and _reads_text(unquote(context.trees["paginate"].members["items"]))
        derived, traits = cls.traits(context.config), context.traits
        has_effects = None if traits.effects == derived.effects else traits.effects
        marker = (context.state.store, f"{context.state.folder}/waiting") if context.state else None

        async def call(argument: Mapping[str, Any]) -> Any:
            until, paginate = argument.get("until"), argument.get("paginate")
            config = cls.parse({**argument, "until": None, "paginate": None})
            endpoint = client.endpoint(config.conn_id)
            url = endpoint.locate(config.url)
            if config.params:
                url = url.with_params(config.params)
            files = await asyncio.to_thread(files_to_upload, config.files, context.folder) if config.files else ()
            method, timeout = (
                config.method or default_method,
                config.timeout or max(endpoint.timeout, context.timeout or 0),
            )
            request = Request.of(method, url, config.headers, config.body, timeout, files)
            request.has_effects = has_effects
            polling = None
            if until is not None:
                polling = Polling(ResponseFormula(until, paths["until"]), config.every, config.give_up_after, marker)
            if config.save_to is not None:
                path = locate(config.save_to, context.folder, None)
                request.download = Download(path, config.max_download_mb, polling.holds if polling else None)
            if paginate is None:
                return await client.call(endpoint, request, config.ok_statuses, polling)
            find_items, find_next = (ResponseFormula(paginate[name], paths[name]) for name in ("items", "next"))
            paging = Paging(find_items, find_next, paginate.get("in") == "body", reads_text, context.expects)
            pages = Pages(paging, request, config.params)
            items = context.new_list()
            await client.paginate(endpoint, request, config.ok_statuses, polling, pages, items.extend)
            return items.finish()

        return Call(call, context.argument, handler=client)


def _default_method(config: Mapping[str, Any]) -> str:
    return "POST" if "body" in config or "files" in config else "GET"


def _url_problems(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    url = config.get("url", "")
    if not isinstance(url, str) or url.startswith("{{"):
        return
    if not is_absolute(url):
        if config.get("conn_id") is None:
            yield "url", "Give a url that starts with http:// or https://, or a conn_id that supplies the host."
    elif "{{" not in url:
        try:
            Url.parse(url)
        except HttpRequestError as error:
            yield "url", str(error)


def _paths(expression: Tree) -> list[tuple[str, ...]]:
    """The fields of the response that an expression reads."""
    return list(references(expression, ROOT))


def _reads_text(expression: Tree) -> bool:
    """Whether it hands the whole body to a function. Nothing else can make a list of a text."""
    return any(
        (expression.kind == "call" and child.kind == "field" and _paths(child) == [("body",)]) or _reads_text(child)
        for child in expression.children
    )


def _paths_by_expression(context: StageContext) -> dict[str, list[tuple[str, ...]]]:
    found = {}
    if context.config.get("until") is not None:
        found["until"] = _paths(context.trees["until"])
    if context.config.get("paginate") is not None:
        found |= {name: _paths(unquote(context.trees["paginate"].members[name])) for name in ("items", "next")}
    return found
