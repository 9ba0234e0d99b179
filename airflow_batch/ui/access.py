"""Who may use the tab. Airflow guards none of a plugin's routes by itself."""

from functools import cache, partial
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.base_auth_manager import COOKIE_NAME_JWT_TOKEN
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models import DagModel
from fastapi import HTTPException, Request

from airflow_batch.ui.app import Tab
from airflow_batch.ui.rest import Visitor

# Records are to a stage what XComs are to a task.
_TO_READ = (DagAccessEntity.RUN, DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)


@cache
def guarded_tab() -> Tab:
    return Tab(signed_in=_signed_in, reader_of_dag=_reader_of_dag)


def _signed_in(request: Request, user: GetUserDep) -> Visitor:
    return Visitor(_token(request), readable=partial(_readable, user))


def _readable(user: Any, dag_ids: list[str]) -> set[str]:
    """Asks what `requires_access_dag` does, but with one query for the teams of all the DAGs."""
    manager, teams = get_auth_manager(), DagModel.get_dag_id_to_team_name_mapping(dag_ids)

    def may_read(dag_id: str, entity: DagAccessEntity) -> bool:
        details = DagDetails(id=dag_id, team_name=teams.get(dag_id))
        return manager.is_authorized_dag(method="GET", access_entity=entity, details=details, user=user)

    return {dag_id for dag_id in dag_ids if all(may_read(dag_id, entity) for entity in _TO_READ)}


def _reader_of_dag(request: Request, user: GetUserDep) -> Visitor:
    for entity in _TO_READ:
        requires_access_dag("GET", entity)(request, user)
    try:
        requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE)(request, user)
    except HTTPException:
        return Visitor(_token(request), may_clear=False)
    return Visitor(_token(request), may_clear=True)


def _token(request: Request) -> str:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    return bearer if scheme.lower() == "bearer" else request.cookies.get(COOKIE_NAME_JWT_TOKEN, "")
