"""Calls a component as the engine would, but with its templates already filled in."""

import asyncio
from dataclasses import replace
from itertools import count
from pathlib import Path

from airflow_batch.components.base import Placement, StageContext, StageState
from airflow_batch.components.builtin.http_request import HttpRequest
from airflow_batch.components.builtin.write_table import WriteTable
from airflow_batch.expressions import compile_expression, parse_expression, quote, struct
from airflow_batch.retries import pause_before_retry
from airflow_batch.store import open_store
from airflow_batch.values import decode_lines


def default_retry(error, attempts):
    return pause_before_retry(None, error, attempts)


class Collected(list):
    def add_lines(self, lines, count):
        self.extend(decode_lines(lines))

    def finish(self, columns=None):
        return list(self)


def bind(component, config, *, bulk=False, new_list=Collected, trees=None, **context):
    placement = Placement(in_loop=True, bulk=bulk)
    return component.bind(
        StageContext("stage", Path(), placement, config, trees or {}, None, new_list, constants=config, **context)
    )


def table_writer(folder):
    """What calls a `write_table` stage. Calls with the same `run` share its state, as retries and redrives do."""
    store, runs = open_store(str(folder / "state"), create=True), count()

    def write(data, run=None, progress=lambda done, total: None, as_of=None, left_out=0, blocks_per_batch=24, **config):
        class Stage(WriteTable):
            def load(self, context):
                return replace(super().load(context), blocks_per_batch=blocks_per_batch)

        config = {"conn_id": "test", "table": "t", "data": data, **config}
        known = {"state": StageState(store, run or f"run-{next(runs)}"), "as_of": as_of, "left_out": left_out}
        context = StageContext("load", folder, Placement(), config, {}, None, Collected, progress=progress, **known)
        return Stage.model_construct(**dict(WriteTable.parse(config))).run(context)

    return write


def requests(configs, *, together=False, **context):
    """The output, or the error, of each call of one `http_request` stage."""
    first, trees, formulas = configs[0], {}, {}
    if "until" in first:
        trees["until"], formulas["until"] = parse_expression(first["until"]), compile_expression(first["until"])
    if paginate := first.get("paginate"):
        trees["paginate"] = struct({name: quote(parse_expression(paginate[name])) for name in ("items", "next")})
        formulas["paginate"] = paginate | {name: compile_expression(paginate[name]) for name in ("items", "next")}
    call = bind(HttpRequest, first, trees=trees, **{"traits": HttpRequest.traits(first), **context})
    configs = [config | formulas for config in configs]

    async def task():
        await call.handler.prepare()
        try:
            batches = [configs] if together else [[config] for config in configs]
            return [
                outcome
                for batch in batches
                for outcome in await asyncio.gather(*map(call.function, batch), return_exceptions=True)
            ]
        finally:
            await call.handler.clean()

    return asyncio.run(task())


def request(**config):
    [outcome] = requests([config])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
