"""The Content-Encoding of a download that is to stay compressed, which aiohttp therefore must not undo."""

import zlib
from collections.abc import Iterable, Iterator

from airflow_batch.formats.compression import compression_of
from airflow_batch.services.http.errors import HttpResponseError
from airflow_batch.settings import MB

GZIP_START = b"\x1f\x8b"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


def own_compression(path: str) -> str | None:
    """The compression that a file's name promises."""
    return "gzip" if path.lower().endswith(".tgz") else compression_of(path)


def is_gzip(headers: dict[str, str]) -> bool:
    return headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")


def unpacked_start(chunks: Iterable[bytes]) -> bytes:
    return next(Gunzip().of(chunks), b"")


class Gunzip:
    """Unpacks gzip data as it arrives, in blocks of bounded size."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_FORMAT)

    def of(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        data = b"".join(chunks)
        while data:
            if self._member.eof:
                self._member = zlib.decompressobj(_GZIP_FORMAT)
            try:
                yield self._member.decompress(data, MB)
            except zlib.error as error:
                raise HttpResponseError(f"The response claims to be gzip data, but is not: {error}.") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail

    def check_end(self) -> None:
        if not self._member.eof:
            raise HttpResponseError("The response's gzip data ends too soon.")
