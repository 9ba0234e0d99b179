from collections.abc import Iterator, Mapping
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
)
from airflow_batch.services.http.errors import HttpRequestError
from airflow_batch.services.http.urls import Url, is_absolute, join_url

Method = Annotated[
    Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]


class Paginate(BaseModel):
    model_config = Component.model_config

    items: str
    """An expression over `{status_code, headers, body}` that yields the page's items."""
    next: str
    """An expression over the same that yields the next page's URL, a Link header, an object of params, or null."""


class HttpRequest(Component):
    """Calls an HTTP API.

    The output is `{status_code, headers, body}`, with header names in lower case and a JSON body parsed. With
    `paginate`, it is one list of the items of all pages.

    Unless the stage has its own `retry`, a call gets 3 attempts on status 429 and, if its method is idempotent, on
    502, 503, 504 and connection errors. `Retry-After` is obeyed.
    """

    url: Annotated[str, Joined(join_url)] = ""
    """The URL or, with `conn_id`, a path below the connection's. Values within it are percent-encoded."""
    conn_id: str | None = None
    """An Airflow HTTP connection, which supplies the host and a basic, bearer or OAuth login."""
    method: Method | None = None
    """Default: GET, or POST if the config has a `body`."""
    headers: dict[str, Any] = Field(default_factory=dict)
    """Further headers. One that is null is left out."""
    params: dict[str, Any] = Field(default_factory=dict)
    """The query's parameters. A list repeats its name, and null is left out."""
    body: Any = None
    """Sent as JSON."""
    timeout: Annotated[Duration, Field(gt=0)] = 30
    """The longest that one request may take, up to the last byte of its response."""
    ok_statuses: list[Annotated[int, Field(ge=100, le=599)]] = Field(default_factory=list)
    """Statuses besides 2xx that are not errors."""
    paginate: Annotated[Paginate | None, Expression(fields=("status_code", "headers", "body"))] = None
    """Reads page after page: `items` finds each page's items, and `next` the page after it."""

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

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        method = str(config.get("method") or ("POST" if "body" in config else "GET")).upper()
        headers = config.get("headers")
        sends_key = isinstance(headers, dict) and "idempotency-key" in map(str.lower, headers)
        only_reads = method in ("GET", "HEAD", "OPTIONS")
        return Traits(effects=not only_reads, idempotent=sends_key or method in ("PUT", "DELETE"), waits=True)

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        from airflow_batch.services.http.client import Client
        from airflow_batch.services.http.messages import Request

        client = Client(context.pace)
        if isinstance(conn_id := context.constants.get("conn_id"), str):
            client.endpoint(conn_id)
        default_method = "POST" if "body" in context.config else "GET"

        async def call(argument: Mapping[str, Any]) -> Any:
            formulas = argument.get("paginate")
            config = cls.parse({**argument, "paginate": None})
            endpoint = client.endpoint(config.conn_id)
            url = endpoint.locate(config.url)
            if config.params:
                url = url.with_params(config.params)
            request = Request.of(config.method or default_method, url, config.headers, config.body, config.timeout)
            if formulas is None:
                return await client.call(endpoint, request, config.ok_statuses)
            items = context.new_list()
            await client.paginate(endpoint, request, config.ok_statuses, formulas, items.extend)
            return items.finish()

        return Call(call, context.argument, handler=client)
