"""What makes `read_file` an inbox: `archive` and `quarantine`."""

import glob
import logging
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.acknowledging import AcknowledgingSource, Consumer, Delivery
from airflow_batch.components.base import Joined, Placement
from airflow_batch.components.builtin.list_files import FileSearch
from airflow_batch.components.source import MalformedSourceError, add_findings
from airflow_batch.errors import BatchError, LimitError
from airflow_batch.formats.atomic import create
from airflow_batch.formats.chunk import Chunk, Malformed
from airflow_batch.formats.file_errors import FileAccessError, FileError, explained
from airflow_batch.formats.files import File, SourceChangedError, locate
from airflow_batch.formats.findings import conflict_in
from airflow_batch.formats.moving import Location, have_same_content, move, unmoved
from airflow_batch.formats.paths import is_url, join_path
from airflow_batch.settings import MB

log = logging.getLogger(__name__)

_PAGE = "See docs/queues.md."
WHOLE_FILE = 0
"""The `line` of the failure that stands for a file which goes to quarantine."""


class Inbox(AcknowledgingSource, FileSearch):
    acknowledging_runner: ClassVar[str] = "airflow_batch.engine.stages.inbox:InboxRunner"

    archive: Annotated[str | None, Joined(join_path)] = Field(default=None, min_length=1)
    """A folder or URL to which each file that was read is moved, once the run has succeeded."""
    quarantine: Annotated[str | None, Joined(join_path)] = Field(default=None, min_length=1)
    """The same for each file that is malformed or has too many bad rows. It gives no record, and the stage goes on."""

    @classmethod
    def acknowledges(cls, config: Mapping[str, Any]) -> bool:
        return bool(config.get("archive") or config.get("quarantine"))

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        yield from super().problems(config, placement)
        for key in (each for each in ("archive", "quarantine") if config.get(each) and placement.in_loop):
            advice = f"Use move_file here. {_PAGE}"
            yield key, f"Files are moved when the run ends, which is for a reader outside loops. {advice}"

    def resource(self) -> str:
        return "files"  # A receipt says all about its file.

    def wanted(self, files: list[File], folder: Path) -> list[File]:
        """A glob with `**` may reach into the archive, whose files must not be read again."""
        places = [self._place(each, folder).path for each in (self.archive, self.quarantine) if each]
        if not (own := tuple(f"{_normal(each)}/" for each in places)):
            return files
        if any(f"{root}/".startswith(own) for root in self._roots(folder)):
            raise FileError(
                f"path lies within the archive or the quarantine, so its files would never leave the inbox. {_PAGE}"
            )
        return [file for file in files if not _normal(file.path).startswith(own)]

    def may_be_empty(self, folder: Path) -> bool:
        """An archive empties the inbox, so no match is normal. A folder that is missing is more likely a mistake."""
        if not self.archive or self.wait or "missing_ok" in self.model_fields_set:
            return self.missing_ok
        for root in self._roots(folder):
            with explained("list", root, self.conn_id):
                if not Location.of(root, self.conn_id).system.has_folder(root):
                    raise FileError(f"The inbox {root} does not exist. If that may happen, set missing_ok. {_PAGE}")
        return True

    def deliveries(self, files: Sequence[File], errors: Mapping[str, str], folder: Path) -> Iterator[Delivery]:
        """Where each file is to go, with its path below the glob's start. Those with `errors` go to quarantine."""
        roots = sorted(self._roots(folder), key=len)
        for file in files:
            if not (place := self.quarantine if file.path in errors else self.archive):
                yield Delivery(file.path)
                continue
            path, target = _normal(file.path), self._place(place, folder)
            root = next((each for each in roots if path.startswith(f"{each}/")), posixpath.dirname(path))
            receipt = {"size": file.size, "version": file.version, "conn_id": file.conn_id}
            to = [f"{target.path.rstrip('/')}/{path.removeprefix(root).lstrip('/')}", target.conn_id]
            yield Delivery(file.path, {"file": receipt, "to": to, "error": errors.get(file.path)})

    def acknowledge(self, done: Sequence[Delivery], returned: Sequence[Delivery], consumer: Consumer) -> None:
        for path, receipt in (each for each in done if each.receipt):
            file = File(path, **receipt["file"])
            try:
                if found := unmoved(file):
                    _put_away(found, Location.of(path, file.conn_id), Location(*receipt["to"]), receipt["error"])
            except SourceChangedError:
                log.info("%s has been delivered again since it was read, and stays for the next run.", path)

    def _place(self, place: str, folder: Path) -> Location:
        """The stage's `conn_id` also serves a URL of the same kind as its `path`."""
        path, scheme = locate(place, folder, None), f"{place.partition('://')[0]}://"
        return Location.of(path, self.conn_id if any(each.startswith(scheme) for each in self._patterns) else None)

    @property
    def _patterns(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    def _roots(self, folder: Path) -> set[str]:
        """The folders in which the globs start."""
        starts = (takewhile(lambda part: not glob.has_magic(part), each.split("/")[:-1]) for each in self._patterns)
        return {_normal(locate("".join(f"{part}/" for part in parts), folder, None)) for parts in starts}


def all_or_nothing(file: File, chunks: Iterator[Chunk], allowed: int) -> Iterator[Chunk]:
    """A file's chunks once it has been read to its end, or else one failure that stands for all of it."""
    findings: dict[str, Any] = {}
    held: list[tuple[int, int, Sequence[Malformed], bool]] = []
    bad: list[Malformed] = []
    with SpooledTemporaryFile(8 * MB) as spool:
        try:
            for chunk in chunks:
                held.append((chunk.count, spool.write(chunk.lines), chunk.malformed, chunk.short_numbers))
                add_findings(findings, chunk.findings)
                bad += chunk.malformed
                if 0 <= allowed < len(bad):
                    rows = [{"path": row.path, "line": row.line, "message": row.message} for row in bad[:5]]
                    raise MalformedSourceError.of(len(bad), allowed, rows)
            error: BatchError | None = conflict_in(findings)
        except FileAccessError:
            raise
        except (FileError, LimitError, MalformedSourceError) as fault:
            error = fault
        if error:
            message = str(error) if file.path in str(error) else f"{file.path}: {error}"
            yield Chunk(0, b"", [Malformed(0, posixpath.basename(file.path), message, file.path, WHOLE_FILE)])
            return
        spool.seek(0)
        for rows_count, size, malformed, short_numbers in held:
            yield Chunk(rows_count, spool.read(size), malformed, short_numbers=short_numbers)
    yield Chunk(0, b"", findings=findings)


def _put_away(file: File, source: Location, wanted: Location, error: str | None) -> None:
    target = next(each for each in _names(file, wanted) if not (held := each.file()) or have_same_content(file, held))
    if error:  # First, since nothing would write it after a crash that came just behind the move.
        note = f"{target.path}.error.txt"
        with explained("write", note, target.conn_id), create(note, target.conn_id) as stream:
            stream.write(f"{error}\n".encode(errors="backslashreplace"))
    move(source, target, only=file)


def _names(file: File, wanted: Location) -> Iterator[Location]:
    """The file's own name, and then others. A serial number would take a look at every earlier file of that name."""
    yield wanted
    yield from (wanted.marked(f"{file.size} {file.version} {turn}") for turn in count())


def _normal(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.normpath(path).rstrip("/")
