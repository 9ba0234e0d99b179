"""Calls a component as the engine would, but with its templates already filled in."""

import asyncio
from pathlib import Path

from airflow_batch.components.base import Placement, StageContext
from airflow_batch.components.builtin.http_request import HttpRequest
from airflow_batch.retries import pause_before_retry
from airflow_batch.values import decode_lines


def default_retry(error, attempts):
    return pause_before_retry(None, error, attempts)


class Collected(list):
    def add_lines(self, lines, count):
        self.extend(decode_lines(lines))

    def finish(self, columns=None):
        return list(self)


def bind(component, config, *, bulk=False, new_list=Collected, **context):
    placement = Placement(in_loop=True, bulk=bulk)
    return component.bind(
        StageContext("stage", Path(), placement, config, {}, None, new_list, constants=config, **context)
    )


def requests(configs, *, together=False, **context):
    """The output, or the error, of each call of one `http_request` stage."""
    call = bind(HttpRequest, configs[0], **context)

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
