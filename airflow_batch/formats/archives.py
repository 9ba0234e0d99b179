"""The members of a zip archive, each of which is read as a file."""

import io
import posixpath
import shutil
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from tempfile import TemporaryFile
from typing import BinaryIO, cast

from airflow_batch.errors import LimitError
from airflow_batch.formats import text
from airflow_batch.formats.files import File, FileError
from airflow_batch.settings import MB

MAX_MEMBERS = 100_000
MAX_UNPACKED = 100 * 1024 * MB
MAX_RATIO = 1100
"""Deflate cannot shrink data more than 1,032 times. An archive that claims more has members that overlap."""

_UTF8_FLAG, _UNICODE_PATH_FIELD = 0x800, 0x7075


def is_archive(path: str) -> bool:
    return path.lower().endswith(".zip")


@dataclass(frozen=True, kw_only=True)
class Member(File):
    """Its path is that of its archive, followed by its name there. It can be read while the archive is open."""

    archive: zipfile.ZipFile = field(compare=False)
    entry: zipfile.ZipInfo = field(compare=False)
    needs_seeking: bool = False

    @contextmanager
    def open(self, read_ahead: int = 0) -> Iterator[BinaryIO]:
        with self.archive.open(self.entry) as stream:
            if not self.needs_seeking:
                yield cast(BinaryIO, stream)
                return
            # Each step back in a member would unpack it again from its start.
            with TemporaryFile(prefix="airflow-batch-") as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield cast(BinaryIO, copy)


@contextmanager
def opened(file: File) -> Iterator[zipfile.ZipFile]:
    try:
        with file.open() as stream, zipfile.ZipFile(_seekable_backwards(stream, file.size)) as archive:
            for entry in archive.infolist():
                entry.filename = _name_of(entry)
                archive.NameToInfo[entry.filename] = entry
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise FileError(f"{file.path} is cut off or damaged, or is not a zip archive: {error}.") from None


def _seekable_backwards(stream: BinaryIO, size: int) -> BinaryIO:
    """The library looks for the directory before a tiny file's start, to which an object store answers otherwise."""
    return io.BytesIO(stream.read()) if size < 1024 else stream


def _name_of(entry: zipfile.ZipInfo) -> str:
    """A member's name as its author saw it, with slashes between its folders.

    The library takes a name without the UTF-8 flag for code page 437, though macOS and Linux write UTF-8 there. It
    reads Info-ZIP's field for the name only from Python 3.12 on.
    """
    name = entry.orig_filename
    if not entry.flag_bits & _UTF8_FLAG:
        written = name.encode("cp437")
        with suppress(UnicodeDecodeError):
            name = (_unicode_path(entry.extra, written) or written).decode()
    return name.replace("\\", "/").removeprefix("./")


def _unicode_path(extra: bytes, written: bytes) -> bytes | None:
    """The name in Info-ZIP's field. Its checksum shows that the member has not been renamed since."""
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        data, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH_FIELD and data[:5] == struct.pack("<BL", 1, zlib.crc32(written)):
            return data[5:]
    return None


def member_of(file: File, archive: zipfile.ZipFile, name: str) -> Member:
    entry = archive.getinfo(name)
    return Member(f"{file.path}/{name}", entry.file_size, file.version, archive=archive, entry=entry)


def plan(file: File, pattern: str | None, missing_ok: bool) -> list[tuple[int, list[str]]]:
    """The members that match, in name order, in groups that are each worth opening the archive for."""
    with opened(file) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename and not entry.is_dir()]
    chosen = sorted((each for each in entries if _matches(each.filename, pattern)), key=lambda each: each.filename)
    if not (chosen or missing_ok):
        names = ", ".join(entry.filename for entry in entries[:10]) + (", ..." if entries[10:] else "")
        raise FileError(f"{file.path} has no member that matches {pattern or '*'}. It holds {names or 'nothing'}.")
    _check(file, chosen)
    groups: list[tuple[int, list[str]]] = []
    enough = text.piece_size(sum(entry.file_size for entry in chosen))
    for entry in chosen:
        size, names_so_far = groups.pop() if groups and groups[-1][0] < enough else (0, [])
        names_so_far.append(entry.filename)
        groups.append((size + entry.file_size, names_so_far))
    return groups


def _matches(name: str, pattern: str | None) -> bool:
    """Hidden files, and the copies of attributes that macOS adds, are matched only by a pattern that starts so."""
    # macOS writes a letter and its accent as two characters, and a keyboard as one.
    name, pattern = unicodedata.normalize("NFC", name), unicodedata.normalize("NFC", pattern or "*")
    base = posixpath.basename(name)
    if name.startswith("__MACOSX/") or (base.startswith(".") and not posixpath.basename(pattern).startswith(".")):
        return False
    subject, pattern = name if "/" in pattern else base, pattern.removeprefix("./")
    return subject == pattern or fnmatchcase(subject, pattern.replace("**/", "*"))


def _check(file: File, entries: list[zipfile.ZipInfo]) -> None:
    """The stated sizes can be trusted, since the library unpacks no more than a member states."""
    if len(entries) > MAX_MEMBERS:
        raise LimitError(f"{file.path} has {len(entries):,} members to read, and the limit is {MAX_MEMBERS:,}.")
    if (size := sum(entry.file_size for entry in entries)) > min(MAX_UNPACKED, MAX_RATIO * file.size):
        raise LimitError(
            f"{file.path} unpacks to {size // MB:,} MB. The limit is {MAX_UNPACKED // MB // 1024} GB, "
            f"and {MAX_RATIO:,} times the archive's own size."
        )
    names: set[str] = set()
    for entry in entries:
        if entry.filename in names:
            raise FileError(f"{file.path} has two members named {entry.filename}, so one of them would be lost.")
        names.add(entry.filename)
        if entry.flag_bits & 1:
            raise FileError(f"{file.path}: {entry.filename} is protected by a password, and cannot be read.")
        # The library lacks Deflate64, and would unpack bzip2 and LZMA without a bound on memory.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileError(f"{file.path}: {entry.filename} is not packed with Deflate, the one method that is read.")
