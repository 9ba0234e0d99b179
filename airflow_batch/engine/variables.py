"""The Airflow Variables that a run reads as `var`.

They are fixed when the run starts. A sensitive one is never stored: like a connection's password, each task that needs
it reads it, so a redrive gets a token that has been renewed.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from airflow_batch import connections
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Pipeline
from airflow_batch.services.masking import conceal
from airflow_batch.settings import airflow_option

_SENSITIVE = re.compile(
    "access_key|api_?key|auth_header|authorization|bearer|connection_string|dsn|keyfile_dict|passphrase|passw(or)?d"
    "|private_key|prox(y|ies)|secret|service_(account|key)|token|webhook_url"
)
"""Airflow's own words for secrets, for the command line, where importing it would take longer than many a run."""

_given: list[Mapping[str, str]] = []


class MissingVariableError(BatchError):
    """A pipeline reads an Airflow Variable that does not exist."""


@contextmanager
def given_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Meanwhile these are the only Variables, so that a test does not depend on the machine's."""
    _given.append(values)
    try:
        yield
    finally:
        _given.pop()


def pin_variables(pipeline: Pipeline, pinned: Mapping[str, str | None]) -> dict[str, str | None]:
    """What to store with a run. A redrive keeps what was `pinned`, and adds those that the edited file reads too."""
    values = variables_of(pipeline.variables, pipeline, pinned)
    return {**pinned, **{name: text for name, text in values.items() if not is_sensitive(name)}}


def variables_of(names: Iterable[str], pipeline: Pipeline, pinned: Mapping[str, str | None]) -> dict[str, str | None]:
    values = {}
    for name in sorted(names):
        is_required = pipeline.variables.get(name)
        if name in pinned and not (is_required and pinned[name] is None):
            values[name] = pinned[name]
            continue
        values[name] = _given[-1].get(name) if _given else connections.variable(name)
        if is_sensitive(name):
            conceal(values[name])
    if missing := [name for name, text in values.items() if text is None and pipeline.variables.get(name)]:
        raise MissingVariableError("\n".join(map(_why_missing, missing)))
    return values


def is_sensitive(name: str) -> bool:
    if "airflow" in sys.modules or airflow_option("core", "sensitive_var_conn_names"):
        connections.import_airflow()
        from airflow_batch.services.operators import compat

        return compat.is_sensitive(name)
    return _SENSITIVE.search(re.sub(r"\W+", "_", name.lower())) is not None


def _why_missing(name: str) -> str:
    return (
        f"There is no Variable {name!r}. Add it in Airflow, or set the environment variable "
        f"AIRFLOW_VAR_{name.upper()}. If it is optional, write not_null(var.{name}, DEFAULT)."
    )
