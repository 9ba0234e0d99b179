"""Streams a response's body into a file, which appears whole or not at all."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from airflow_batch.errors import LimitError
from airflow_batch.formats.atomic import create
from airflow_batch.settings import MB


@dataclass(frozen=True)
class Download:
    path: str
    limit_mb: int
    condition: Callable[[dict[str, Any]], bool] | None = None
    """Judges a response by its status and headers. One that fails it is not saved."""

    async def save(self, chunks: AsyncIterator[bytes], stated_size: int | None) -> dict[str, Any]:
        """`{path, size}`. The file is written on other threads, so that a slow disk or store holds up no other call."""
        self._check(stated_size or 0)
        size, pending = 0, bytearray()
        with ExitStack() as opened:
            stream = await asyncio.to_thread(opened.enter_context, create(self.path))
            async for chunk in chunks:
                self._check(size := size + len(chunk))
                pending += chunk
                if len(pending) >= 2 * MB:
                    await asyncio.to_thread(stream.write, pending)
                    pending = bytearray()
            await asyncio.to_thread(stream.write, pending)
            await asyncio.to_thread(opened.pop_all().close)
        return {"path": self.path, "size": size}

    def _check(self, size: int) -> None:
        if size > self.limit_mb * MB:
            raise LimitError(
                f"The download to {self.path} is larger than {self.limit_mb:,} MB. "
                "If it is meant to be, raise the stage's max_download_mb."
            )
