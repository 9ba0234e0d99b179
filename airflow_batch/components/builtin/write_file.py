"""The `write_file` component."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import Call, Component, Joined, Operation, Placement, StageContext, Traits
from airflow_batch.expressions import Tree, has_template, literal, references, struct
from airflow_batch.expressions.operators import checked_array
from airflow_batch.expressions.tree import ROOT, SCOPE, local
from airflow_batch.formats.atomic import create
from airflow_batch.formats.compression import compressing
from airflow_batch.formats.files import locate
from airflow_batch.formats.options import ColumnType, FormatName, WriteOptions
from airflow_batch.formats.paths import Name, join_path
from airflow_batch.formats.registry import format_name, load_format, settled
from airflow_batch.formats.written import WrittenFiles
from airflow_batch.services.spilling.items import ItemKey, item_key
from airflow_batch.services.spilling.partitioning import partitions


class WriteFile(Component):
    """Writes records to a file, which appears whole or not at all.

    The output is `{path, count}`. Missing folders are made, and a file that is already there is replaced.

    A `path` that reads `item` gives each record its own path, and one file is written for each distinct path. The
    output is then `{files: [{path, count}], count}`, in path order. If the stage runs again in a redrive, it removes
    the files that it wrote before and no longer writes.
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
    path: Annotated[str, Joined(join_path, roots=("item",))] = Field(min_length=1)
    """A local path or a URL such as `s3://bucket/key`. A final `.gz` or `.zst` compresses the file. It may read `item`,
    as in `out/{{item.month}}.csv`."""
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

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        template = context.trees["path"]  # It calls a function that joins its children, the pieces of the path.
        places = [place for place, piece in enumerate(template.children) if _reads_item(piece)]
        if not places:
            return super().bind(context)

        def run(argument: Mapping[str, Any]) -> dict[str, Any]:
            def path_of(values: list[Any]) -> str:
                names = dict(zip(places, map(Name, values), strict=True))
                path: str = template.value(*(names.get(*each) for each in enumerate(argument["pieces"])))
                return path

            return cls.parse(argument["config"])._write_each(argument["key"], path_of, context)

        shared = [literal(None) if place in places else piece for place, piece in enumerate(template.children)]
        key = item_key("path", Tree("list", tuple(_rooted_in_item(template.children[place]) for place in places)))
        return Call(run, struct({"config": context.argument, "pieces": Tree("list", tuple(shared)), "key": key}))

    def run(self, context: StageContext) -> dict[str, Any]:
        path = locate(self.path, context.folder, self.conn_id)
        with _log_of(context) as log:
            return self._write(self.data, path, self._options(format_name(path, self.format)), log)

    def _write_each(self, key: ItemKey, path_of: Callable[[list[Any]], str], context: StageContext) -> dict[str, Any]:
        data, files, total = checked_array(self.data, "data"), context.new_list(), 0
        # Columns and their types come from the whole list, so that all the files can be read as one table.
        options = cache(lambda name: settled(data, self._options(name)))

        def checked_path(values: list[Any]) -> str:
            format_name(path := locate(path_of(values), context.folder, self.conn_id), self.format)
            return path

        with closing(partitions(data, key, checked_path)) as parts, _log_of(context) as log:
            for path, records in parts:
                files.extend([self._write(records, path, options(format_name(path, self.format)), log)])
                context.progress(total := total + len(records), len(data))
        return {"files": files.finish(), "count": total}

    def _options(self, name: FormatName) -> WriteOptions:
        columns = dict.fromkeys(self.columns) if isinstance(self.columns, list) else self.columns
        return WriteOptions(name, columns, self.escape_formulas)

    def _write(self, data: Any, path: str, options: WriteOptions, log: WrittenFiles | None) -> dict[str, Any]:
        write = load_format(options.format).write
        with create(path, self.conn_id) as file, compressing(file, path) as stream:
            count = write(data, stream, options)
        if log:
            log.add(path, self.conn_id)
        return {"path": path, "count": count}


@contextmanager
def _log_of(context: StageContext) -> Iterator[WrittenFiles | None]:
    """Outside loops, a stage that runs again removes the files that it wrote before in this run and does not now."""
    log = WrittenFiles(context.state.store, context.state.folder) if context.state else None
    yield log
    if log:
        log.remove_others()


def _reads_item(piece: Tree) -> bool:
    return any(path[:1] == ("item",) for path in references(piece))


def _rooted_in_item(tree: Tree) -> Tree:
    """A piece of the template as an expression whose root is the item."""
    if tree.kind in ("field", "required") and tree.children[0].value is SCOPE:
        return local(ROOT) if (tree.value if tree.kind == "field" else tree.value[0]) == "item" else tree
    return tree.over(map(_rooted_in_item, tree.children)) if tree.children else tree
