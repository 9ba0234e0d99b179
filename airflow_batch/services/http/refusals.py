"""Responses with status 200 whose body says that the request has failed."""

import re
from collections.abc import Collection
from typing import Any

from airflow_batch.services.http.errors import HttpStatusError
from airflow_batch.services.http.messages import Request, Response, excerpt
from airflow_batch.services.secrets import Secrets
from airflow_batch.values import to_text

_GRAPHQL_DOCUMENT = re.compile(
    r"(\s|#.*\n)*+(\{\s*[A-Za-z_.#]|(query|mutation|subscription|fragment)\b[^{}]*\{)",
)
"""Other APIs have a `query` too, which is words, SQL or JSON."""


def check_body(response: Response, body: Any, secrets: Secrets, ignored: Collection[str] = ()) -> None:
    """Raises if the body has `"ok": false`, or GraphQL's `errors`. `ignored` fields are left to the stage."""
    if response.status != 200 or not isinstance(body, dict):
        return
    if body.get("ok") is False and "ok" not in ignored:
        problem = f'"ok": false{excerpt(to_text(body), secrets)}'
    elif body.get("errors") and "errors" not in ignored and _is_graphql(response.request):
        problem = f"GraphQL errors{excerpt(to_text(body['errors']), secrets)}"
    else:
        return
    error = HttpStatusError(f"{response.request} answered 200, but with {problem}")
    if isinstance(data := body.get("data"), dict) and any(data.values()):
        response.request.mark_as_done(error)  # GraphQL has carried out the other parts of a mutation.
    raise error


def _is_graphql(request: Request) -> bool:
    fields = request.body if isinstance(request.body, dict) else request.url.params
    return (
        "graphql" in request.url.text.partition("?")[0].lower()
        or "graphql" in request.headers.get("content-type", "")
        or "persistedQuery" in to_text(fields.get("extensions"))
        or (isinstance(query := fields.get("query"), str) and _GRAPHQL_DOCUMENT.match(query) is not None)
    )
