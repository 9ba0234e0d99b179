"""The `move_file` component."""

import posixpath
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import Component, Joined, StageContext, Traits
from airflow_batch.formats.files import locate
from airflow_batch.formats.moving import Location, move
from airflow_batch.formats.paths import is_url, join_path


class MoveFile(Component):
    """Moves or renames a file, also from one store to another.

    The output is `{path}`, where the file now is. Missing folders are made. If `from` is gone and `to` is there, the
    move has succeeded, so it can be repeated after a crash.
    """

    example: ClassVar[dict[str, Any]] = {
        "stages": [{"id": "archive", "component": "move_file", "config": {"from": "inbox/a.csv", "to": "done/a.csv"}}],
        "files": {"inbox/a.csv": "id\n1\n"},
        "result": {"path": "<any>"},
    }

    source: Annotated[str, Joined(join_path)] = Field(alias="from", min_length=1)
    """The file: a local path, or a URL such as `s3://bucket/key`. It is not a glob."""
    to: Annotated[str, Joined(join_path)] = Field(min_length=1)
    """Its new path or URL. If that ends in `/`, it is a folder, in which the file keeps its name."""
    conn_id: str | None = None
    """The Airflow connection of each URL that does not name its own, as `sftp://partner@host/a.csv` does."""
    overwrite: bool = False
    """Whether a file with other content at `to` is replaced. Otherwise that is an error."""

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(effects=True, idempotent=True, waits=True)

    def run(self, context: StageContext) -> dict[str, Any]:
        to = self.to + posixpath.basename(self.source) if self.to.endswith("/") else self.to
        # One side may be local. If both are, a connection is a sign of a forgotten scheme, which `locate` reports.
        unused = None if is_url(self.source) or is_url(to) else self.conn_id
        source, target = (Location.of(locate(path, context.folder, unused), self.conn_id) for path in (self.source, to))
        move(source, target, overwrite=self.overwrite)
        return {"path": target.path}
