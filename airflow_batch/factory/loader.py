"""Finds the pipeline files below a loader. An error here would make all their DAGs stale, so no file's gets out."""

import os
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, get_parsing_context

from airflow_batch.engine.stages.base import fewer_collections
from airflow_batch.errors import BatchError
from airflow_batch.factory.archives import unpacked
from airflow_batch.factory.assets import resolve_asset_schedules
from airflow_batch.factory.broken import broken_dag
from airflow_batch.factory.dags import check_as_airflow_will, pipeline_dag
from airflow_batch.operators import compat, sources
from airflow_batch.operators.base import Definition
from airflow_batch.pipeline import InvalidPipelineError, load_pipeline, pipeline_name
from airflow_batch.pipeline.discovery import SUFFIXES


@dataclass(frozen=True)
class _Claim:
    """A file, and the DAG that it gets."""

    dag_id: str
    path: Path
    clash: str | None = None
    """The problem, if another file has the same name."""
    is_copy: bool = False


def load_dags(namespace: MutableMapping[str, Any], folder: str | Path | None = None) -> None:
    """Makes a DAG of every pipeline file below the calling file: `load_dags(globals())`.

    :param namespace: The loader's `globals()`, where Airflow looks for DAGs.
    :param folder: Where to look instead of in the loader's folder, from which a relative path starts.
    """
    loader = Path(namespace["__file__"]).absolute()
    below = Path(os.path.normpath(unpacked(loader.parent) / (folder or "")))
    # Every task parses its DAG's file again, and needs only its own DAG.
    wanted = get_parsing_context().dag_id
    with fewer_collections():
        for claim in _claim_of(wanted, below) if wanted else _claims(below, _pipeline_files(below)):
            namespace[f"pipeline {claim.dag_id}"] = _dag_of(claim, loader, is_task=bool(wanted))
    if not wanted:
        resolve_asset_schedules([each for each in namespace.values() if isinstance(each, DAG)])


def _dag_of(claim: _Claim, loader: Path, *, is_task: bool) -> DAG:
    if claim.clash:
        return broken_dag(claim.dag_id, claim.path, claim.clash, loader, is_copy=claim.is_copy)
    try:
        pipeline = load_pipeline(claim.path)
        dag = pipeline_dag(Definition(pipeline))
        check_as_airflow_will(dag, pipeline, loader)
    except (Exception, SystemExit) as error:
        return broken_dag(claim.dag_id, claim.path, _problems(error, claim.path), loader)
    if not is_task:  # A task may be given an older version of its bundle.
        sources.keep_locally(pipeline)
    return dag


def _problems(error: BaseException, path: Path) -> str:
    if isinstance(error, InvalidPipelineError):
        return str(error)
    reason = str(error) if isinstance(error, BatchError) else f"{type(error).__name__}: {error}"
    return f"{path}: {' '.join([*getattr(error, '__notes__', ()), reason])}"


def _claim_of(dag_id: str, folder: Path) -> list[_Claim]:
    """The file of one DAG, found with as little reading as may be."""
    usual = next((path for path in _usual_paths(dag_id, folder) if path.is_file()), None)
    if usual and not compat.ignoring_folders(folder) and pipeline_name(usual) == dag_id:
        return [_Claim(dag_id, usual)]
    files = _pipeline_files(folder)
    if claims := [claim for claim in _claims(folder, files) if claim.dag_id == dag_id]:
        return claims
    # The mistake may hide the file's name, which only the DAG processor's machine remembers.
    file_names = {source.file_name for source in sources.last_good_sources(dag_id)}
    return [_Claim(dag_id, path) for path in files if path.name in file_names and not _is_valid(path)][:1]


def _claims(folder: Path, files: list[Path]) -> Iterator[_Claim]:
    by_name = defaultdict(list)
    for path in files:
        by_name[_name_of(path)].append(path)
    for name, paths in by_name.items():
        # So that a stray copy does not stop the original, a file that is called after the DAG keeps it.
        owner = paths[0] if len(paths) == 1 else next((p for p in _usual_paths(name, folder) if p in paths), None)
        listed = " and ".join(str(path.relative_to(folder)) for path in paths)
        clash = f"{listed} have the same name, {name!r}. Give each its own `name`."
        yield _Claim(name, owner) if owner else _Claim(name, paths[0], clash)
        for path in (path for path in paths if owner and path != owner):
            dag_id = f"{name[:200]}.duplicate-{sha256(bytes(path.relative_to(folder))).hexdigest()[:6]}"
            yield _Claim(dag_id, path, clash, is_copy=True)


def _usual_paths(name: str, folder: Path) -> list[Path]:
    return [folder / f"{name}{suffix}" for suffix in SUFFIXES]


def _name_of(path: Path) -> str:
    """A file keeps its DAG for as long as it has a mistake, even if that hides or changes its `name`."""
    name, last = pipeline_name(path), sources.last_name_of(path)
    return last if last and last != name and not _is_valid(path) else name


def _is_valid(path: Path) -> bool:
    try:
        load_pipeline(path)
    except (Exception, SystemExit):
        return False
    return True


def _pipeline_files(folder: Path) -> list[Path]:
    paths = (path for path in compat.files_not_ignored(folder) if path.name.endswith(SUFFIXES))
    # Hidden ones are editors' lock files, and the versions that Kubernetes keeps behind a mounted folder.
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))
