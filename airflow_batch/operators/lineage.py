"""The files and tables that a task has read and written, for OpenLineage. Only its provider leads here."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow.providers.openlineage.extractors import OperatorLineage
from airflow.providers.openlineage.sqlparser import DatabaseInfo, SQLParser
from openlineage.client.event_v2 import Dataset
from openlineage.common.sql import DbTableMeta

from airflow_batch.connections import connection, sql_hook
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.expressions import Tree, is_true, references
from airflow_batch.formats.paths import is_url
from airflow_batch.operators.base import BatchOperator
from airflow_batch.operators.ranges import RangeOperator, SplitOperator
from airflow_batch.operators.single import PipelineOperator
from airflow_batch.operators.stage import StageTask
from airflow_batch.pipeline import Stage
from airflow_batch.services.masking import masked
from airflow_batch.store import open_store

log = logging.getLogger(__name__)

_Datasets = tuple[list[Dataset], list[Dataset]]
"""Inputs and outputs."""


def lineage_of(task: BatchOperator, task_instance: Any) -> OperatorLineage:
    """A stage is reported by the task that has its id, with all the stages of its loop. One task reports them all."""
    found: _Datasets = [], []
    for use in _uses(task, task_instance):
        try:
            for datasets, more in zip(found, _DATASETS[use.component](use), strict=True):
                datasets += [each for each in more if each not in datasets]
        except Exception as error:  # The other stages' lineage is still worth having.
            log.warning("Stage %r reports no lineage: %s", use.stage.id, error)
    return OperatorLineage(inputs=found[0], outputs=found[1])


@dataclass(frozen=True)
class _Use:
    """A stage in a run, whose config can be filled in as far as it is the same for every record."""

    run: Run
    stage: Stage

    @property
    def component(self) -> str:
        return self.stage.spec.component.replace("-", "_")

    @property
    def folder(self) -> Path:
        return self.stage.folder or self.run.pipeline.folder

    def is_known(self, tree: Tree) -> bool:
        return all(
            path[:1] in (("input",), ("run",), ("var",))
            or (path[0] == "stages" and path[1] in self.run.pipeline.stages)
            for path in references(tree)
        )

    def value(self, tree: Tree | None) -> Any:
        """None for a field that is absent, or that depends on the record."""
        return self.run.scope([tree]).evaluate(tree) if tree and self.is_known(tree) else None

    def is_switched_off(self) -> bool:
        return (when := self.stage.when) is not None and self.is_known(when) and not is_true(self.value(when))


def _uses(task: BatchOperator, task_instance: Any) -> Iterator[_Use]:
    is_of_stage = isinstance(task, StageTask) and not isinstance(task, SplitOperator | RangeOperator)
    if task.definition is None or not (is_of_stage or isinstance(task, PipelineOperator)):
        return
    if (stored := StoredRun.find(open_store(), task_instance.dag_id, task_instance.run_id)) is None:
        return
    run = Run.resume(stored, task.definition.pipeline)
    for outer in run.pipeline.stages.values():
        is_ours = not isinstance(task, StageTask) or task.stage_id == outer.id
        if is_ours and run.outcome(outer.id) and not _Use(run, outer).is_switched_off():
            uses = (_Use(run, stage) for stage in outer.family())
            yield from (use for use in uses if use.component in _DATASETS and not use.is_switched_off())


def _files(use: _Use, *, are_patterns: bool) -> list[Dataset]:
    """Where the names come from a pattern or from the records, the dataset is the folder that holds them all."""
    paths: list[str] = []
    for template in tree.children if (tree := use.stage.trees["path"]).kind == "list" else [tree]:
        if use.is_known(template):
            paths += [value] if isinstance(value := use.value(template), str) else value
        elif known := next(place for place, piece in enumerate(template.children) if not use.is_known(piece)):
            paths.append(_folder_of("".join(str(use.value(piece)) for piece in template.children[:known])))
    return [_file(path, use.folder, is_pattern=are_patterns) for path in paths]


def _folder_of(start: str) -> str:
    return start[: start.rfind("/") + 1]


def _file(path: str, folder: Path, *, is_pattern: bool) -> Dataset:
    """Named as Airflow's own operators name it, so that their lineage and ours join up."""
    if path.startswith(("http://", "https://")):
        path = path.partition("?")[0]  # The query may hold a signature.
    elif is_pattern and (wildcard := re.search(r"[*?[]", path)):
        path = _folder_of(path[: wildcard.start()])
    if not is_url(path) or path.startswith("file://"):
        return Dataset("file", masked(str((folder / path.removeprefix("file://")).resolve())))
    scheme, _, location = path.partition("://")
    authority, _, key = location.partition("/")
    return Dataset(f"{scheme}://{authority.rpartition('@')[2]}", masked(key.rstrip("/")) or "/")


def _tables(use: _Use, named_by: Callable[[SQLParser], tuple[list[Any], list[Any]]]) -> _Datasets:
    if sqlite := use.value(use.stage.trees.get("sqlite")):
        database, parser = DatabaseInfo("sqlite", str((use.folder / sqlite).resolve())), SQLParser("sqlite")
    elif conn_id := use.value(use.stage.trees.get("conn_id")):
        hook, login = sql_hook(conn_id), connection(conn_id)
        place = ":".join(str(part) for part in (login.host, login.port) if part)
        database = hook.get_openlineage_database_info(login) or DatabaseInfo(str(login.conn_type), place, login.schema)
        parser = SQLParser(hook.get_openlineage_database_dialect(login), hook.get_openlineage_default_schema())
    else:
        return [], []
    inputs, outputs = parser.get_metadata_from_parser(*named_by(parser), database, parser.create_namespace(database))
    for dataset in (*inputs, *outputs):
        dataset.name = dataset.name.removeprefix("None.")  # The parser puts that for a database that has no name.
    return inputs, outputs


def _of_sql(use: _Use) -> _Datasets:
    def named_by(parser: SQLParser) -> tuple[list[Any], list[Any]]:
        parsed = parser.parse(use.stage.written("query"))
        return (parsed.in_tables, parsed.out_tables) if parsed else ([], [])

    return _tables(use, named_by)


def _of_write_table(use: _Use) -> _Datasets:
    def named_by(parser: SQLParser) -> tuple[list[Any], list[Any]]:
        table = use.value(use.stage.trees["table"])
        return [], [
            DbTableMeta(table if "." in table or not parser.default_schema else f"{parser.default_schema}.{table}")
        ]

    return _tables(use, named_by)


_DATASETS: dict[str, Callable[[_Use], _Datasets]] = {
    "read_file": lambda use: (_files(use, are_patterns=True), []),
    "write_file": lambda use: ([], _files(use, are_patterns=False)),
    "sql": _of_sql,
    "write_table": _of_write_table,
}
