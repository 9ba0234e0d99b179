"""The Batch pages as an ASGI app, to be mounted on Airflow's."""

import logging
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from airflow_batch.errors import BatchError, StoreError
from airflow_batch.ui.dag_routes import dag_router, pipelines_router
from airflow_batch.ui.overview import UNREACHABLE
from airflow_batch.ui.rest import ROOT_APP, Visitor
from airflow_batch.ui.routes import STATIC, router

log = logging.getLogger(__name__)

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'self'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


class Tab:
    """`signed_in` and `reader_of_dag` are FastAPI dependencies that refuse whoever is not."""

    def __init__(self, *, signed_in: Callable[..., Visitor], reader_of_dag: Callable[..., Visitor]) -> None:
        self.app = FastAPI(openapi_url=None, dependencies=[Depends(signed_in)])
        self.app.include_router(pipelines_router, dependencies=[_admitting(signed_in)])
        for below_dag in (dag_router, router):
            self.app.include_router(below_dag, dependencies=[_admitting(reader_of_dag)])
        self.app.add_api_route("/static/{name}", _static_file)
        self.app.add_exception_handler(StoreError, _unreachable)
        self.app.add_exception_handler(BatchError, _unfit)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        scope[ROOT_APP] = scope["app"]  # Our own app is about to take its place.
        await self.app(scope, receive, send_with_headers)


def _admitting(check: Callable[..., Visitor]) -> Any:
    async def admit(request: Request, visitor: Annotated[Visitor, Depends(check)]) -> None:
        request.state.visitor = visitor

    return Depends(admit)


def _static_file(name: str) -> Response:
    for path in STATIC.iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix])
    raise HTTPException(404)


def _unreachable(request: Request, error: Exception) -> Response:
    log.warning("%s", error)  # Where the store is, and why it refused, is not for every reader of a DAG.
    return JSONResponse({"detail": UNREACHABLE}, 503)


def _unfit(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 422)
