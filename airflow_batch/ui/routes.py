"""The routes below one run. `app` puts them all behind the permission to read its DAG."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from airflow_batch.engine.error_groups import ANY_WORDS
from airflow_batch.engine.search.failures import Failures
from airflow_batch.engine.search.finding import Cursor, Search, records_of
from airflow_batch.engine.search.history import with_sendings
from airflow_batch.engine.search.records import Record, Selection, StageRecords
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.store import Store, open_store
from airflow_batch.ui.downloads import Format, download, download_failures
from airflow_batch.ui.overview import CLEANED, Overview, not_a_batch, overview
from airflow_batch.ui.previews import preview_of, record_preview
from airflow_batch.ui.rest import RunClient

STATIC = Path(__file__).with_name("static")

router = APIRouter(prefix="/dags/{dag_id}/runs/{run_id}")


def work_store() -> Store:
    try:
        return open_store()
    except BatchError as error:  # Such as a connection that the API server lacks.
        raise StoreError(str(error)) from error


def _stored_run(dag_id: str, run_id: str) -> StoredRun:
    if (run := StoredRun.find(work_store(), dag_id, run_id)) is None:
        raise HTTPException(404, CLEANED)
    return run


Run = Annotated[StoredRun, Depends(_stored_run)]
Client = Annotated[RunClient, Depends()]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=100)]


def _records(run: Run, stage_id: str) -> StageRecords:
    if (records := records_of(run, stage_id)) is None:
        raise HTTPException(404, f"No loop, reader or load {stage_id!r} has records in this run.")
    return records


Records = Annotated[StageRecords, Depends(_records)]


def _failures(
    records: Records, stage: str | None = None, type: str | None = None, shape: str = ANY_WORDS, nested: bool = False
) -> Failures:
    return Failures(records.failure_files(nested=nested), stage, type, shape)


FailedRecords = Annotated[Failures, Depends(_failures)]


@router.get("/")
def page() -> Response:
    return FileResponse(STATIC / "index.html")


@router.get("/status")
async def status(client: Client) -> Response:
    return json_response(msgspec.structs.asdict(await _overview(client)) | {"may_clear": client.visitor.may_clear})


@router.post("/redrive")
async def redrive(request: Request, client: Client) -> Response:
    # A form cannot send JSON, and a script on another site may not without the consent of CORS.
    is_json = request.headers.get("Content-Type", "").partition(";")[0] == "application/json"
    if not is_json or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(403, "A redrive must be sent as application/json, and not by a page of another site.")
    if not client.visitor.may_clear:
        raise HTTPException(403, "A redrive needs the permission to clear this DAG's tasks.")
    view = await _overview(client)
    if view.redrive is None:
        raise HTTPException(
            409, view.notice or "Only a run that has ended, and in which something failed, is redriven."
        )
    if view.redrive.refusal:
        raise HTTPException(409, view.redrive.refusal)
    await client.clear(view.redrive.tasks)
    return json_response({"stages": view.redrive.stages})


@router.get("/lookup")
def lookup(run: Run, text: str, stage: str | None = None) -> Response:
    search = Search(run, text, stage)
    found = {"by_key": search.by_key(), "by_index": search.followed(search.by_index())}
    return json_response({name: _previews(run, records) for name, records in found.items()})


@router.get("/search")
def search(run: Run, text: str, stage: str | None = None, cursor: str | None = None, limit: Limit = 10) -> Response:
    search = Search(run, text, stage)
    step = search.by_text(Cursor.parse(cursor) if cursor else None, limit)
    records, after = _previews(run, search.followed(step.records)), step.cursor and str(step.cursor)
    return json_response({"records": records, "cursor": after, "searched": step.searched, "total": step.total})


@router.get("/stages/{stage_id}/records")
def records_page(run: Run, records: Records, outcome: Selection, offset: Offset = 0, limit: Limit = 10) -> Response:
    total, page = records.page(outcome, offset, limit)
    return json_response({"total": total, "offset": offset, "records": _previews(run, page)})


@router.get("/stages/{stage_id}/failures")
def failures_page(records: Records, failures: FailedRecords, offset: Offset = 0, limit: Limit = 10) -> Response:
    page = [record_preview(records.failed(failure)) for failure in failures.page(offset, limit)]
    return json_response({"total": len(failures), "offset": offset, "records": page})


@router.get("/stages/{stage_id}/failures.{format}")
def failures_file(
    failures: FailedRecords, dag_id: str, stage_id: str, format: Format, nested: bool = False
) -> Response:
    return download_failures(failures, f"{dag_id}-{stage_id}-{'nested-' * nested}failures", format)


@router.get("/stages/{stage_id}/output")
def output_preview(run: Run, stage_id: str) -> Response:
    return json_response(preview_of(_output(run, run.stage_folder(stage_id))))


@router.get("/stages/{stage_id}/output.{format}")
def output_file(run: Run, dag_id: str, stage_id: str, format: Format) -> Response:
    return download(_output(run, run.stage_folder(stage_id)), f"{dag_id}-{stage_id}", format)


@router.get("/result")
def result_preview(run: Run) -> Response:
    return json_response(preview_of(_output(run, run.result_folder)))


@router.get("/result.{format}")
def result_file(run: Run, dag_id: str, format: Format) -> Response:
    return download(_output(run, run.result_folder), f"{dag_id}-result", format)


async def _overview(client: RunClient) -> Overview:
    dag_run = await client.read()
    return not_a_batch(dag_run) or await run_in_threadpool(lambda: overview(work_store(), dag_run))


def _previews(run: StoredRun, records: list[Record]) -> list[dict[str, Any]]:
    return list(map(record_preview, with_sendings(run, records)))


def _output(run: StoredRun, folder: str) -> Any:
    outcome = latest_outcome(run.store, folder)
    if outcome is None or "output" not in outcome.report:
        raise HTTPException(404, "There is no such output in this run, or not yet.")
    return outcome.member("output", run.store)


def json_response(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
