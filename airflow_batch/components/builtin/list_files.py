"""The `list_files` component, and the config that it shares with `read_file`."""

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import Component, Duration, Joined, Placement, StageContext, Traits
from airflow_batch.errors import NotReadyError
from airflow_batch.formats.files import File, FileError, find, locate
from airflow_batch.formats.paths import join_pattern


class FileSearch(Component):
    path: Annotated[str, Joined(join_pattern)] = Field(min_length=1)
    """A local path or a URL such as `s3://bucket/key`. It may be a glob, with `*`, `?`, `[a-z]` and `**`."""
    conn_id: str | None = None
    """The Airflow connection of an object store or an SFTP server."""
    missing_ok: bool = False
    """Whether no match is an empty list rather than an error."""
    wait: Duration = 0
    """How long to wait for a match. In Airflow the task frees its worker meanwhile."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if config.get("wait") and config.get("missing_ok") is True:
            yield "wait", "missing_ok accepts no match at once, so there is nothing to wait for. Remove one of them."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(waits=True)

    def matches(self, context: StageContext) -> list[File]:
        """The files to read, each with a version that holds on every worker."""
        return [file.portable(context.folder) for file in self._found(context)]

    def wanted(self, files: list[File], folder: Path) -> list[File]:
        """Those of the glob's matches that count."""
        return files

    def may_be_empty(self, folder: Path) -> bool:
        """Whether no match is an empty list."""
        return self.missing_ok

    def _found(self, context: StageContext) -> list[File]:
        files = self.wanted(find(self.path, context.folder, self.conn_id), context.folder)
        if files or self.may_be_empty(context.folder):
            return files
        problem = f"No file matches {locate(self.path, context.folder, self.conn_id)}"
        if self.wait:
            raise NotReadyError(problem, patience=self.wait)
        raise FileError(f"{problem}. If that may happen, set missing_ok or wait.")


class ListFiles(FileSearch):
    """Lists the files that match a glob.

    The output is `[{path, name, size, modified}]` in name order. `path` is absolute or a URL, `size` is in bytes, and
    `modified` is ISO 8601 in UTC. Folders are left out, and so are hidden files unless the glob spells out their dot.
    """

    example: ClassVar[dict[str, Any]] = {
        "stages": [{"id": "inbox", "component": "list_files", "config": {"path": "inbox/*.csv"}}],
        "files": {"inbox/north.csv": "id\n1\n", "inbox/notes.txt": "Not a table."},
        "result": [{"path": "<any>", "name": "north.csv", "size": 5, "modified": "<any>"}],
    }

    def run(self, context: StageContext) -> Any:
        listing = context.new_list()
        listing.extend(
            {"path": file.path, "name": posixpath.basename(file.path), "size": file.size, "modified": file.modified}
            for file in self._found(context)
        )
        return listing.finish()
