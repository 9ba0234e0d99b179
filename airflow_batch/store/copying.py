"""Copies between local files with the kernel's help, where it offers any."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from airflow_batch.settings import MB

_COPY_BYTES = 8 * MB


def copy_in_kernel(path: str, size: int, stream: BinaryIO) -> bool:
    """If it fails, the stream is where it was. An ordinary copy then either works, or says which file is at fault."""
    if sys.platform != "linux" or not hasattr(os, "copy_file_range"):
        return False
    try:
        target = stream.fileno()
        stream.flush()
        start, copied = stream.tell(), 0
        with Path(path).open("rb") as file:
            while count := os.copy_file_range(file.fileno(), target, _COPY_BYTES, copied, start + copied):
                start_writeback(stream, start + copied, count)
                copied += count
    except OSError:
        return False
    if copied == size:
        stream.seek(start + size)
    return copied == size


def start_writeback(file: BinaryIO, start: int, size: int) -> None:
    """Linux takes this advice as the cue to write to the disk, so that the final flush has little to wait for."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
