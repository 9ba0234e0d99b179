"""What the components that work on a SQL database share."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from airflow_batch.components.base import Component, Joined, Placement, StageContext
from airflow_batch.formats.paths import is_url, join_path
from airflow_batch.services.sql.errors import SqlError


class DatabaseComponent(Component):
    conn_id: str = ""
    """The Airflow connection of the database."""
    sqlite: Annotated[str, Joined(join_path)] = ""
    """Instead of `conn_id`: the path of a local SQLite file, which is made if need be."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if bool(config.get("conn_id")) == bool(config.get("sqlite")):
            yield "sqlite" if "sqlite" in config else "conn_id", "Name the database by `conn_id`, or else by `sqlite`."

    def database(self, context: StageContext) -> str | Path:
        """The connection's id, or the SQLite file."""
        if is_url(self.sqlite):
            raise SqlError(f"A SQLite file must be local, which {self.sqlite} is not.")
        return _beside(context.folder, self.sqlite) if self.sqlite else self.conn_id


_beside = lru_cache(Path.joinpath)
