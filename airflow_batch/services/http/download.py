"""Streams a response's body into a file, which appears whole or not at all."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

from airflow_batch.errors import LimitError
from airflow_batch.formats.atomic import create, start_flushing
from airflow_batch.services.http import codings
from airflow_batch.settings import MB

_BLOCK = 4 * MB
"""What is handed to the writing thread at a time. One block is written while the next arrives."""


@dataclass(frozen=True)
class Download:
    """A stage's `save_to`."""

    path: str
    limit_mb: int
    condition: Callable[[dict[str, Any]], bool] | None = None
    """Judges a response by its status and headers. One that fails it is not saved."""

    @property
    def stays_compressed(self) -> bool:
        """Stores label a `.gz` file with a Content-Encoding. If that were undone, the file would belie its name."""
        return codings.own_compression(self.path) is not None

    def check_size(self, size: int) -> None:
        if size > self.limit_mb * MB:
            raise LimitError(
                f"The download to {self.path} is larger than {self.limit_mb:,} MB. "
                "If it is meant to be, raise the stage's max_download_mb."
            )


class PartialFile:
    """A download on its way, which ends with `finish` or `discard`. `headers` are those of its first response.

    The file is written on a thread of its own, so that a slow disk or store holds up no other call.
    """

    def __init__(self, download: Download, headers: dict[str, str]) -> None:
        self._download, self._headers = download, headers
        self.received = 0
        self._block: list[bytes] = []
        self._handed_over = self._size = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._opened = ExitStack()
        self._stream: BinaryIO | None = None
        self._gunzip: codings.Gunzip | None = None

    @property
    def short_content(self) -> bytes | None:
        """The content, or at least its start, if less than a block has arrived."""
        if self._handed_over:
            return None
        is_packed = self._download.stays_compressed and codings.is_gzip(self._headers)
        return codings.unpacked_start(self._block) if is_packed else b"".join(self._block)

    async def extend(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            self._block.append(chunk)
            self.received += len(chunk)
            self._download.check_size(self.received)
            if self.received - self._handed_over >= _BLOCK:
                await self._after_writing(self._write, self._block)
                self._block, self._handed_over = [], self.received

    async def finish(self) -> dict[str, Any]:
        """Puts the file in its place, and returns `{path, size}`."""
        await asyncio.wrap_future(await self._after_writing(self._write_last, self._block))
        self._thread.shutdown(wait=False)
        return {"path": self._download.path, "size": self._size}

    async def discard(self) -> None:
        error = InterruptedError("The download was given up")
        removal = self._thread.submit(self._opened.__exit__, type(error), error, None)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.gather(asyncio.wrap_future(removal), return_exceptions=True))

    async def _after_writing(self, write: Callable[[list[bytes]], None], block: list[bytes]) -> Future[None]:
        """Starts to write a block, once the one before it is written."""
        if self._writing:
            await asyncio.wrap_future(self._writing)
        self._writing = self._thread.submit(write, block)
        return self._writing

    def _write(self, block: list[bytes]) -> None:
        if self._stream is None:
            self._stream = self._opened.enter_context(create(self._download.path))
            self._gunzip = codings.Gunzip() if self._has_outer_gzip(block) else None
        chunks: Iterable[bytes] = self._gunzip.of(block) if self._gunzip else block
        start = self._size
        for chunk in chunks:
            self._size += len(chunk)
            self._download.check_size(self._size)
            self._stream.write(chunk)
        start_flushing(self._stream, start, self._size)

    def _write_last(self, block: list[bytes]) -> None:
        self._write(block)
        if self._gunzip:
            self._gunzip.check_end()
        self._opened.close()

    def _has_outer_gzip(self, start: list[bytes]) -> bool:
        """Whether the body comes in gzip that is not the file's own, as when a server compresses all that it sends."""
        own = codings.own_compression(self._download.path)
        if own is None or not codings.is_gzip(self._headers):
            return False
        return own != "gzip" or codings.unpacked_start(start).startswith(codings.GZIP_START)
