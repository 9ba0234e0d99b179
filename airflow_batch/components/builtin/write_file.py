"""The `write_file` component."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import Component, Joined, Placement, StageContext, Traits
from airflow_batch.expressions import has_template
from airflow_batch.formats.atomic import create
from airflow_batch.formats.compression import compressing
from airflow_batch.formats.files import locate
from airflow_batch.formats.options import ColumnType, FormatName, WriteOptions
from airflow_batch.formats.paths import join_path
from airflow_batch.formats.registry import format_name, load_format


class WriteFile(Component):
    """Writes records to a file, which appears whole or not at all.

    The output is `{path, count}`. Missing folders are made, and a file that is already there is replaced.
    """

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "save", "component": "write_file", "config": {"data": "{{input.orders}}", "path": "out/orders.csv"}}
        ],
        "input": {"orders": [{"id": 1, "total": 20}, {"id": 2, "total": 35.5}]},
        "result": {"path": "<any>", "count": 2},
    }

    data: Any
    """A list of records: objects, if the file is a table. A JSON file takes any value."""
    path: Annotated[str, Joined(join_path)] = Field(min_length=1)
    """A local path or a URL such as `s3://bucket/key`. A final `.gz` or `.zst` compresses the file."""
    conn_id: str | None = None
    """The Airflow connection of an object store or an SFTP server."""
    format: FormatName | None = None
    """By default the file's extension tells."""
    columns: list[str] | dict[str, ColumnType] | None = None
    """The keys to write, in order, with or without their types. By default all, in order of first appearance."""
    escape_formulas: bool = True
    """CSV and TSV: whether text that a spreadsheet would run as a formula gets a leading `'`."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if placement.in_loop and isinstance(config.get("path"), str) and not has_template(config["path"]):
            message = "In a loop, each record would replace the file of the one before it."
            yield "path", f"{message} Put a value of the record in the path, or write the loop's output after the loop."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(effects=True, idempotent=True, waits=True)

    def run(self, context: StageContext) -> dict[str, Any]:
        path = locate(self.path, context.folder, self.conn_id)
        columns = dict.fromkeys(self.columns) if isinstance(self.columns, list) else self.columns
        options = WriteOptions(format_name(path, self.format), columns, self.escape_formulas)
        write = load_format(options.format).write
        with create(path, self.conn_id) as file, compressing(file, path) as stream:
            count = write(self.data, stream, options)
        return {"path": path, "count": count}
