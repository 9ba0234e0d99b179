"""A multipart/form-data body, whose files are read only while they are sent."""

import asyncio
import mimetypes
import os
import posixpath
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from airflow_batch.formats.files import File, FileError, explained, locate, look_up
from airflow_batch.services.http.urls import form_fields
from airflow_batch.settings import MB
from airflow_batch.values import to_text

_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "%5C"})
"""These would end a name, or the header that holds it. Browsers spell them in this way."""


def files_to_upload(paths: Mapping[str, str | list[str]], folder: Path) -> list[tuple[str, File]]:
    """Each file with the name of its field."""
    found = []
    for name, written in form_fields(paths):
        with explained("upload", path := locate(written, folder, None)):
            if (file := look_up(path)) is None:
                raise FileError(f"Cannot upload {path}: there is no such file.")
        found.append((name, file))
    return found


class Multipart:
    """It can be sent any number of times. Its size is known first, since many servers refuse a chunked upload."""

    def __init__(self, fields: Mapping[str, Any], files: Sequence[tuple[str, File]]) -> None:
        self.boundary = os.urandom(16).hex()
        self._pieces: list[bytes | File] = []
        for name, value in form_fields(fields):
            kind = "application/json" if isinstance(value, dict | list) else None
            self._pieces.append(self._head(name, None, kind) + to_text(value).encode() + b"\r\n")
        for name, file in files:  # These come last, as S3 requires.
            kind, compression = mimetypes.guess_type(filename := posixpath.basename(file.path))
            kind = kind if kind and not compression else "application/octet-stream"
            self._pieces += [self._head(name, filename, kind), file, b"\r\n"]
        self._pieces.append(f"--{self.boundary}--\r\n".encode())
        self.size = sum(piece.size if isinstance(piece, File) else len(piece) for piece in self._pieces)

    async def blocks(self) -> AsyncGenerator[bytes]:
        """If a file changes meanwhile, they end early with an error, so the server never has a whole request."""
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
                continue
            with piece.explaining(), ExitStack() as opened:
                stream, left = await asyncio.to_thread(opened.enter_context, piece.open()), piece.size
                while left and (block := await asyncio.to_thread(stream.read, min(left, MB))):
                    left -= len(block)
                    yield block
            await asyncio.to_thread(piece.check)

    def _head(self, name: str, filename: str | None, kind: str | None) -> bytes:
        head = f'--{self.boundary}\r\nContent-Disposition: form-data; name="{name.translate(_ESCAPES)}"'
        if filename is not None:
            head += f'; filename="{filename.translate(_ESCAPES)}"'
        if kind:
            head += f"\r\nContent-Type: {kind}"
        return f"{head}\r\n\r\n".encode()
