"""The routes that look across runs: those of the Batch page, and those below one DAG."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from airflow_batch.engine.search.history import History
from airflow_batch.ui.pipelines import dag_page, pipeline_rows, run_link
from airflow_batch.ui.previews import record_preview
from airflow_batch.ui.rest import ListClient
from airflow_batch.ui.routes import STATIC, Limit, Offset, json_response, work_store

Client = Annotated[ListClient, Depends()]

pipelines_router = APIRouter()
dag_router = APIRouter(prefix="/dags/{dag_id}")


@pipelines_router.get("/")
def pipelines_page() -> Response:
    return FileResponse(STATIC / "pipelines.html")


@pipelines_router.get("/pipelines")
async def pipelines(request: Request, client: Client) -> Response:
    dags, active = await client.batch_dags(), await client.active_runs()

    def rows() -> Response:
        readable = request.state.visitor.readable([dag.dag_id for dag in dags])
        return json_response(
            {"pipelines": pipeline_rows(work_store(), [dag for dag in dags if dag.dag_id in readable], active)}
        )

    return await run_in_threadpool(rows)


@dag_router.get("/")
def runs_page() -> Response:
    return FileResponse(STATIC / "runs.html")


@dag_router.get("/runs")
async def runs(client: Client, dag_id: str, offset: Offset = 0, limit: Limit = 10, failed: bool = False) -> Response:
    known = await client.latest_runs(dag_id)
    page = await run_in_threadpool(lambda: dag_page(work_store(), dag_id, known, offset, limit, failed=failed))
    return json_response(page)


@dag_router.get("/history")
def history(dag_id: str, key: str, offset: Offset = 0, limit: Limit = 10, skipped: bool = False) -> Response:
    past = History(work_store(), dag_id)
    total = past.look_up(key, with_skipped=skipped)
    records = [record_preview(event.record) | {"run": run_link(event.run)} for event in past.events(offset, limit)]
    may_be_skipped = not skipped and any(stage.keys[1:] for run in past.runs for stage in run.stages)
    found = {"total": total, "offset": offset, "records": records, "may_be_skipped": may_be_skipped}
    return json_response(found | {"last_sent": past.last_sent()})
