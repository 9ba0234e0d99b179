"""gzip and zstd, in bounded memory."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import BinaryIO, cast

from airflow_batch.formats.files import File, FileError

SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}

_ZSTD_FEED = 256
"""The decompressor's output cannot be capped, and this much input makes at most 8 MB."""
_ZSTD_WINDOW = 2**31
"""That of `zstd --long=31`, which is the longest. A file takes only as much memory as its own window."""


def compression_of(path: str) -> str | None:
    return SUFFIXES.get(f".{path.rpartition('.')[2].lower()}")


def compressing(stream: BinaryIO, path: str) -> AbstractContextManager[BinaryIO]:
    """`stream` behind the compression that the file's name asks for. It is left open."""
    match compression_of(path):
        case "gzip":
            return cast(BinaryIO, gzip.GzipFile("", "wb", compresslevel=4, fileobj=stream, mtime=0))
        case "zstd":
            import zstandard

            return zstandard.ZstdCompressor(write_checksum=True).stream_writer(stream, closefd=False)
    return nullcontext(stream)


def decompressed(stream: BinaryIO, file: File, size: int) -> Iterator[bytes]:
    """The contents of a stream in blocks of at most `size` bytes, undoing the compression that its name tells of."""
    kind = compression_of(file.path)
    try:
        if kind and not file.size:
            raise EOFError
        if kind == "zstd":
            yield from _unzstd(stream, size)
        else:
            yield from iter(partial((gzip.GzipFile(fileobj=stream) if kind else stream).read, size), b"")
    except EOFError:
        raise FileError(f"{file.path} is cut off: its {kind} data ends too soon.") from None
    except (gzip.BadGzipFile, zlib.error, _ZstdError) as error:
        raise FileError(f"{file.path} is damaged, or is not {kind} data: {error}.") from None


class _ZstdError(Exception):
    """Stands for the library's error, so that the library is imported only for its files."""


def _unzstd(stream: BinaryIO, size: int) -> Iterator[bytes]:
    # The library's own stream reader takes a frame that is cut off for a whole one.
    import zstandard

    decompressor, frame, output = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW), None, bytearray()
    while data := stream.read(_ZSTD_FEED):
        while data:
            frame = frame or decompressor.decompressobj()
            try:
                output += frame.decompress(data)
            except zstandard.ZstdError as error:
                raise _ZstdError(error) from None
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        while len(output) >= size:
            yield bytes(output[:size])
            del output[:size]
    if frame:
        raise EOFError
    if output:
        yield bytes(output)
