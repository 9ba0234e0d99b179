"""Pipelines in a zipped DAG. They are unpacked, so that their handlers and data are files like any others."""

import tempfile
import zipfile
from pathlib import Path

from msgspec import Struct

from airflow_batch.errors import LimitError
from airflow_batch.operators.sources import local_cache
from airflow_batch.settings import MB
from airflow_batch.store import key_part

MAX_UNPACKED_MB = 1024


class _Unpacked(Struct):
    checksums: dict[str, int]
    """Of each file that came from the archive."""


def unpacked(folder: Path) -> Path:
    """The folder itself or, if it lies in a zip archive, its unpacked copy on this machine."""
    if (archive := next((each for each in (folder, *folder.parents) if each.is_file()), None)) is None:
        return folder
    # The copy keeps its place when the archive changes, and with it whatever its pipelines have written there.
    cache, key = local_cache(), f"archives/{key_part(str(archive))}"
    copy, before = Path(cache.address(key)), cache.load(f"{key}.json", _Unpacked) or _Unpacked({})
    with zipfile.ZipFile(archive) as zipped:
        members = [each for each in zipped.infolist() if not each.is_dir() and _stays_inside(each.filename)]
        if sum(member.file_size for member in members) > MAX_UNPACKED_MB * MB:
            raise LimitError(f"{archive} unpacks to more than {MAX_UNPACKED_MB} MB. Keep large data outside it.")
        for member in members:
            if before.checksums.get(member.filename) != member.CRC or not (copy / member.filename).exists():
                _extract(zipped, member, copy)
    if (now := _Unpacked({member.filename: member.CRC for member in members})) != before:
        for name in before.checksums.keys() - now.checksums.keys():
            (copy / name).unlink(missing_ok=True)
        cache.save(f"{key}.json", now)
    return copy / folder.relative_to(archive)


def _stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _extract(zipped: zipfile.ZipFile, member: zipfile.ZipInfo, copy: Path) -> None:
    """The file appears whole, since other tasks may be reading it."""
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (target := copy / member.filename).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
        Path(zipped.extract(member, scratch)).replace(target)
