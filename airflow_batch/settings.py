"""The `[batch]` section of Airflow's configuration, read without importing Airflow."""

import configparser
import os
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from airflow_batch.errors import BatchError

SECTION = "batch"
MB = 1024 * 1024


def _option(default: object, description: str, since: str = "0.1.0") -> Any:
    return field(default=default, metadata={"description": description, "since": since})


@dataclass(frozen=True)
class Settings:
    work_store: str = _option(
        "",
        "The folder or object-store URL that holds each run's records and checkpoints. Every worker and the API "
        "server must see the same one. Empty: the folder `batch` in AIRFLOW_HOME.",
    )
    work_store_conn_id: str = _option("", "The connection of a work store that is an object store.")
    retention: str = _option(
        "",
        "How long a pipeline's finished runs stay in the work store, such as 30d. Each run that ends removes older "
        "ones. Empty: until `airflow-batch clean`.",
    )
    ranges: int = _option(
        0,
        "How many tasks share a large parallel loop or source. On a cluster, give its number of cores. "
        "0: the cores of the machine that plans the work, and at most 16.",
    )
    max_list_mb: int = _option(
        256, "The largest list, in MB of JSON, that a function such as sort_by or index_by may hold in memory."
    )
    spill_memory_mb: int = _option(
        256,
        "The memory, in MB, in which a stage such as sort or join works. A larger list spills to the disk.",
        "0.2.0",
    )
    spill_folder: str = _option(
        "",
        "The folder on each worker's own disk to which such a stage spills. Empty: the system's temporary folder.",
        "0.2.0",
    )
    max_record_mb: int = _option(32, "The largest single record in a file, or HTTP response, in MB.")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def airflow_home() -> Path:
    return Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()


def airflow_option(section: str, name: str) -> str | None:
    """An option's text from the environment or else airflow.cfg, where Airflow itself looks first."""
    if (text := os.environ.get(f"AIRFLOW__{section}__{name}".upper())) is None:
        path = Path(os.environ.get("AIRFLOW_CONFIG", airflow_home() / "airflow.cfg")).expanduser()
        text = _config_file(path).get(section, name, fallback=None)
    return text and os.path.expandvars(text)


@cache
def _config_file(path: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser()
    parser.read(path, encoding="utf-8")
    return parser


@cache
def settings() -> Settings:
    values: dict[str, Any] = {}
    for option in fields(Settings):
        if text := airflow_option(SECTION, option.name):
            if option.type is int and not text.isdecimal():
                raise BatchError(f"The setting [{SECTION}] {option.name} must be a whole number, not {text!r}.")
            values[option.name] = int(text) if option.type is int else text
    return Settings(**values)
