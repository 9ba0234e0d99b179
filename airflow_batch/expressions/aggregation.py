"""Metrics by group, in one pass.

The pass only sorts each record's values into its group's buffer. The arithmetic is left to builtins, over many values
at a time: a buffer that has grown long is condensed into partial results, so memory follows the number of groups.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from copy import copy
from functools import partial
from itertools import chain, islice
from typing import Any

from airflow_batch.expressions.compiler import Compiler, compile_tree
from airflow_batch.expressions.errors import ExpressionError
from airflow_batch.expressions.folds import FOLDS, Fold
from airflow_batch.expressions.operators import SELF_KEYED, identity
from airflow_batch.expressions.parsing import parse_call
from airflow_batch.expressions.program import Program, prepared
from airflow_batch.expressions.source import indented
from airflow_batch.expressions.streams import Array, Block, reading
from airflow_batch.expressions.sums import averages_of, sums_of
from airflow_batch.expressions.tree import SCOPE, Tree, apply, literal, struct, variable

_BUFFERED_RECORDS = 500_000
"""Shared among the groups, though each may buffer 32 records, and none needs more than 512."""
_RECORDS_BETWEEN_SWEEPS = 16_384
_RECORDS_BETWEEN_WEIGHINGS = 1000
_GROUPS_PER_BLOCK = 512
_BLOCKS_PER_PART = 8
_BYTES_PER_GROUP, _BYTES_PER_VALUE = 250, 50


class TooManyGroupsError(Exception):
    """The groups do not fit in memory. `Aggregation.parts` and `merged` give the same rows without holding them."""


def _distinct(values: Block) -> set[Hashable]:
    return set(values if set(map(type, values)) <= SELF_KEYED else map(identity, values))


def _unite(sets: list[set[Hashable]]) -> set[Hashable]:
    sets[0].update(*sets[1:])
    return sets[0]


_METRICS = {name: FOLDS[name] for name in ("sum", "avg", "min", "max")}
_METRICS |= {"count": FOLDS["length"], "count_distinct": Fold("distinct", _distinct, _unite, len)}


def parse_metric(text: str) -> Tree:
    """A struct of one member: the metric's function, and the expression that it is applied to."""
    name, arguments = parse_call(text, dict.fromkeys(_METRICS, (1,)) | {"count": (0, 1)})
    return struct({name: Tree("list", tuple(arguments))})


class Aggregation:
    """Takes the keys as `parse_expression` makes them, and the metrics as `parse_metric` does."""

    def __init__(self, keys: Mapping[str, Tree], metrics: Mapping[str, Tree]) -> None:
        self.scope_values: list[Tree] = []
        """What the expressions take from the scope. `rows` needs their values."""
        self._key_count = len(keys)
        self.metrics: list[tuple[str, str, int | None]] = []
        """Each one's name, its function, and its column in the buffers. `count()` has none."""
        columns: dict[Hashable, Tree] = {}
        for name, metric in metrics.items():
            ((function, arguments),) = metric.members.items()
            column = None
            for argument in arguments.children:
                # A buffer need not keep alive a large value that is only counted.
                columns.setdefault(form := (_form(argument), function == "count"), _presence(argument, function))
                column = list(columns).index(form)
            self.metrics.append((name, function, column))
        self._width = len(columns) or 1
        self._expressions = [*keys.values(), *columns.values()]
        self._of_item = [prepared(apply(self._lift(tree), variable("item"))) for tree in self._expressions]
        self._collect = self._write_pass(self._of_item[: len(keys)], self._of_item[len(keys) :] or [literal(None)])
        self._objects = _write_objects([*keys, *metrics])

    def expressions(self, *scope_values: Any) -> Iterator[tuple[Tree, Callable[[Block], Block]]]:
        """Each key and then each of the buffers' columns, with the function that gives its values for a block."""
        parameters = [f"value{number}" for number in range(len(scope_values))]
        for expression, tree in zip(self._expressions, self._of_item, strict=True):
            function = compile_tree(tree, *parameters, "item")
            yield expression, partial(_for_each, partial(function, *scope_values) if scope_values else function)

    def _write_pass(self, keys: list[Tree], columns: list[Tree]) -> Callable[..., None]:
        compiler = Compiler()
        key_trees = {f"key{number}": tree for number, tree in enumerate(keys)}
        cell_trees = {f"cell{number}": tree for number, tree in enumerate(columns)}
        self_keyed, keyed = compiler.constant(SELF_KEYED), compiler.constant(_keyed)

        def body() -> list[str]:
            lines = [f"{name} = {compiler.value(tree)}" for name, tree in (key_trees | cell_trees).items()]
            for key in key_trees:
                lines += [f"if type({key}) is not str and type({key}) not in {self_keyed}:"]
                lines += [f"    {key} = {keyed}({key}, originals)"]
            buffer = f"groups[({', '.join(key_trees)})]"
            if len(cell_trees) == 1:
                return [*lines, f"{buffer}.append(cell0)"]
            return [*lines, f"{buffer}.extend(({', '.join(cell_trees)}))"]

        parameters = "".join(f", value{number}" for number in range(len(self.scope_values)))
        header = f"def collect(block, groups, originals{parameters}):"
        return compiler.load([header, *indented(compiler.loop("item", "block", body))], "collect")

    def _lift(self, tree: Tree) -> Tree:
        """`tree` with variables for the parts that come from the scope alone."""
        if tree.free == {SCOPE} and tree.kind != "block":
            self.scope_values.append(tree)
            return variable(f"value{len(self.scope_values) - 1}")
        return tree.over([self._lift(child) for child in tree.children]) if SCOPE in tree.free else tree

    def rows(self, items: Array, *scope_values: Any, room: float = math.inf, most: float = math.inf) -> Iterator[Block]:
        """One object for each group, in blocks. Without keys there is always one group.

        If the groups need more than `room` bytes, or are more than `most`, it raises `TooManyGroupsError` before it
        gives any row.
        """
        groups: dict[Any, Block] = defaultdict(list, {} if self._key_count else {(): []})
        originals: dict[Hashable, Any] = {}
        summaries: dict[Hashable, list[Any]] = {}
        unswept = swept = unweighed = 0
        with reading(items) as blocks:
            for block in blocks:
                self._collect(block, groups, originals, *scope_values)
                unswept += len(block)
                if unswept > max(_RECORDS_BETWEEN_SWEEPS, 4 * len(groups)):
                    self._sweep(groups, summaries)
                    unswept, swept = 0, self._values_held(groups, summaries)
                if (unweighed := unweighed + len(block)) > _RECORDS_BETWEEN_WEIGHINGS:
                    unweighed = 0
                    weight = self._weight(groups, summaries, originals, swept + unswept * self._width)
                    if weight > room or len(groups) > most:
                        raise TooManyGroupsError
        all_keys, all_buffers = iter(groups), iter(groups.values())
        while keys := list(islice(all_keys, _GROUPS_PER_BLOCK)):
            results = self._totals(keys, list(islice(all_buffers, _GROUPS_PER_BLOCK)), summaries)
            yield self._objects(*self._key_columns(keys, originals), *results)

    def parts(self, items: Array, *scope_values: Any) -> Iterator[tuple[Block, list[Block]]]:
        """For a few blocks at a time, the keys of their groups in order of first appearance, and their buffers."""
        with reading(items) as blocks:
            while several := list(islice(blocks, _BLOCKS_PER_PART)):
                groups: dict[Any, Block] = defaultdict(list)
                originals: dict[Hashable, Any] = {}
                for block in several:
                    self._collect(block, groups, originals, *scope_values)
                if groups:
                    columns = self._key_columns(list(groups), originals)
                    yield list(zip(*columns, strict=True)) or [()], list(groups.values())

    @property
    def distinct_metrics(self) -> list[str]:
        """The names of the metrics that count distinct values."""
        return [name for name, function, _ in self.metrics if function == "count_distinct"]

    def values_of(self, metric: str, buffers: list[Block]) -> list[Block]:
        """The values that each of these buffers has for a metric, nulls included."""
        column = next(column for name, _, column in self.metrics if name == metric)
        return [buffer[column :: self._width] for buffer in buffers]

    def merged(
        self, chunks: Iterable[Iterable[tuple[Hashable, Block]]], distinct_counts: Mapping[str, Iterator[int]]
    ) -> Iterator[tuple[list[int], Block]]:
        """The rows of groups whose parts come one after another, each with the number of its first part.

        A part is its group's identity, and a list of its keys, its buffer and its number. The results of the
        `distinct_metrics` are given, in the same order of groups. So only one group is held for long.
        """
        plain = copy(self)
        plain.metrics = [(each[0], "count", None) if each[0] in distinct_counts else each for each in self.metrics]
        firsts: dict[Hashable, Block] = {}
        summaries: dict[Hashable, list[Any]] = {}

        def finished() -> tuple[list[int], Block]:
            keys, buffers, numbers = zip(*firsts.values(), strict=True)
            results = plain._totals(list(firsts), list(buffers), summaries)
            for position, (name, _, _) in enumerate(self.metrics):
                if name in distinct_counts:
                    results[position] = list(islice(distinct_counts[name], len(firsts)))
            return list(numbers), self._objects(*zip(*keys, strict=True), *results)

        for chunk in chunks:
            for group, part in chunk:
                if (first := firsts.setdefault(group, part)) is not part:
                    first[1] += part[1]
            group, unfinished = firsts.popitem()
            if firsts:
                yield finished()
            firsts = {group: unfinished}
            plain._sweep({group: unfinished[1]}, summaries)
        if firsts:
            yield finished()

    def _key_columns(self, keys: list[Any], originals: dict[Hashable, Any]) -> Iterable[Iterable[Any]]:
        columns: Iterable[Iterable[Any]] = [keys] if self._key_count == 1 else zip(*keys, strict=True)
        return [[originals.get(key, key) for key in column] for column in columns] if originals else columns

    def _totals(self, keys: list[Any], buffers: list[Block], summaries: dict[Hashable, list[Any]]) -> list[Block]:
        """For each metric, its value for each of these groups."""
        results = self._results(buffers)
        for row, key in enumerate(keys if summaries else ()):
            if summary := summaries.pop(key, None):
                for column, result in zip(results, self._finish(summary, buffers[row]), strict=True):
                    column[row] = result
        return results

    def _values_held(self, groups: dict[Hashable, Block], summaries: dict[Hashable, list[Any]]) -> int:
        held = sum(map(len, groups.values()))
        if self.distinct_metrics:  # A value in a set takes about twice the room of one in a list.
            held += 2 * sum(len(part) for summary in summaries.values() for part in summary if type(part) is set)
        return held

    def _weight(self, groups: dict[Any, Block], summaries: Sized, originals: Sized, values: int) -> float:
        """Roughly the bytes that the groups take, if their keys and values are as long as those of the newest one."""
        key, buffer = next(reversed(groups.items()))
        sample = buffer[-self._width :] or [None]
        per_key, per_value = _BYTES_PER_GROUP + len(repr(key)), _BYTES_PER_VALUE + len(repr(sample)) / len(sample)
        per_summary = _BYTES_PER_GROUP * len(self.metrics)
        return (len(groups) + 2 * len(originals)) * per_key + len(summaries) * per_summary + values * per_value

    def _sweep(self, groups: dict[Hashable, Block], summaries: dict[Hashable, list[Any]]) -> None:
        long = min(max(_BUFFERED_RECORDS // len(groups), 32), 512) * self._width
        for key, buffer in groups.items():
            if len(buffer) > long:
                summaries[key] = self._condense(summaries.get(key), buffer)
                buffer.clear()

    def _condense(self, summary: list[Any] | None, buffer: Block) -> list[Any]:
        """Each metric's partial result: those in `summary`, with the buffer added."""
        partials: dict[tuple[str, int | None], Any] = {}
        columns: dict[int | None, Block] = {}
        result = []
        for position, (name, function, column) in enumerate(self.metrics):
            fold = _METRICS[function]
            if column not in columns:
                values = buffer[column :: self._width] if self._width > 1 else buffer
                columns[column] = values if column is None or all(values) else _present(values)
            if (key := (fold.family, column)) not in partials:
                part = _for_metric(name, fold.part, columns[column])
                partials[key] = fold.merge([summary[position], part]) if summary else part
            result.append(partials[key])
        return result

    def _finish(self, summary: list[Any], buffer: Block) -> Iterator[Any]:
        for (name, function, _), part in zip(self.metrics, self._condense(summary, buffer), strict=True):
            yield _for_metric(name, _METRICS[function].finish, part)

    def _results(self, buffers: list[Block]) -> list[Block]:
        """For each metric, its value for each of these buffers."""
        columns: dict[int, _Column] = {}
        results = []
        for name, function, column in self.metrics:
            if column is None:
                results.append([len(buffer) // self._width for buffer in buffers])
                continue
            if column not in columns:
                width = self._width
                columns[column] = _Column([buffer[column::width] for buffer in buffers] if width > 1 else buffers)
            results.append(_for_metric(name, columns[column].results, function))
        return results


class _Column:
    """One expression's values, less nulls, for many groups. Their types are checked for all of them at once."""

    def __init__(self, groups: list[Block]) -> None:
        self._kinds = set(map(type, chain.from_iterable(groups)))
        if type(None) in self._kinds:
            self._kinds.remove(type(None))
            groups = [_present(group) if None in group else group for group in groups]
        self._groups = groups

    def results(self, function: str) -> Block:
        groups, kinds = self._groups, self._kinds
        if function == "count":
            return list(map(len, groups))
        if function == "count_distinct" and kinds <= SELF_KEYED:
            return list(map(len, map(set, groups)))
        if function in ("min", "max") and (kinds <= {int, float} or (kinds == {str} and not _may_be_times(groups))):
            choose = min if function == "min" else max
            return [choose(group) if group else None for group in groups]
        if function in ("sum", "avg"):
            return sums_of(groups) if function == "sum" else averages_of(groups)
        fold = _METRICS[function]
        return [fold.finish(fold.part(group)) for group in groups]


def _for_each(function: Callable[[Any], Any], block: Block) -> Block:
    return list(map(function, block))


def _may_be_times(groups: list[Block]) -> bool:
    return ":" in "".join(chain.from_iterable(groups))


def _for_metric(metric: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except ExpressionError as error:
        raise type(error)(f"metrics.{metric}: {error}") from None


def _present(values: Block) -> Block:
    return [value for value in values if value is not None]


def _keyed(value: Any, originals: dict[Hashable, Any]) -> Hashable:
    originals.setdefault(key := identity(value), value)
    return key


def _presence(tree: Tree, function: str) -> Tree:
    if function != "count":
        return tree
    return Tree("if", (Tree("equal", (tree, literal(None))), literal(None), literal(True)))


def _form(tree: Tree) -> Hashable:
    """The same for trees that were parsed from the same text, unless they bind names."""
    return tuple((node.kind, len(node.children), repr(node.value)) for node in tree.walk())


def _write_objects(names: list[str]) -> Callable[..., Block]:
    """A function from columns to the objects with these keys."""
    program = Program()
    cells = [f"cell{number}" for number in range(len(names))]
    with program.block("def objects(*columns):"):
        program.line("rows = []")
        with program.block(f"for {', '.join(cells)}, in zip(*columns):"):
            program.line(f"rows.append({program.value(struct(dict(zip(names, map(variable, cells), strict=True))))})")
        program.line("return rows")
    return program.build("objects")
