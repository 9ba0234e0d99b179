"""Runs the whole-list stages, and makes short lists take the ways of those that are larger than memory."""

import json
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from airflow_batch.components.builtin import aggregate
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.scope import Scope
from airflow_batch.expressions import aggregation, literal
from airflow_batch.services.spilling import joining, queries, scratch
from tests.support.running import lay_out, stage


@cache
def _stage(component, config):
    with tempfile.TemporaryDirectory() as folder:
        return lay_out({"stages": [stage("s", component, json.loads(config))]}, Path(folder)).stages["s"]


def run_stage(component, config, **lists):
    """The output of a stage whose config also has these lists, which may be lazy."""
    parsed = _stage(component, json.dumps({name: f"{{{{input.{name}}}}}" for name in lists} | config))
    scope = Scope({"input": literal(lists)})
    return scope.evaluate(Runtime(Path()).bind(parsed, scope).tree)


@contextmanager
def spilling(forced=True):
    """Every sort and join goes through DuckDB, in small pieces, and every spool is a file. Gives the queries made."""
    made, query = [], queries._pieces
    changes = [(module, "spill_memory", lambda: 0) for module in (aggregate, joining, queries, scratch)]
    changes += [(queries, "_PIECE_BYTES", 24), (queries, "CHUNK_BYTES", 100), (scratch, "CHUNK_BYTES", 200)]
    changes += [(aggregation, "_RECORDS_BETWEEN_WEIGHINGS", 0), (aggregation, "_BLOCKS_PER_PART", 2)]
    with ExitStack() as stack:
        stack.enter_context(patch.object(queries, "_pieces", lambda sql, *rest: made.append(sql) or query(sql, *rest)))
        for module, name, value in changes if forced else ():
            stack.enter_context(patch.object(module, name, value))
        yield made
