"""Works out whom a watermark or a memory belongs to: the stages, inputs and Variables that have made it."""

import pathlib
from collections.abc import Iterable, Iterator
from hashlib import sha256

from airflow_batch.components.base import Compute
from airflow_batch.components.builtin.logger import Logger
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop.keys import content_digest
from airflow_batch.engine.run import Run, definition_of
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.engine.variables import is_sensitive, variables_of
from airflow_batch.expressions import Tree, references
from airflow_batch.expressions.references import Path
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import own_trees
from airflow_batch.values import to_text


def scope_digest(value: object) -> str | None:
    """All that is stored of a `scope`, whose value may be a secret."""
    return None if value is None else sha256(to_text(value).encode(errors="replace")).hexdigest()[:10]


def owner_of_loop(run: Run, loop: Stage, scope: str | None) -> Owner:
    members = [each for each in loop.family() if each is not loop and not _only_logs(each)]
    owner = owner_of(run, members, scope, [loop.trees.get("variables")])
    owner.stages = {each.id: content_digest(_what_it_does(each)) for each in members}
    owner.stages[loop.id] = content_digest(loop.written("variables"))
    return owner


def owner_of(run: Run, stages: Iterable[Stage], scope: str | None, further: Iterable[Tree | None] = ()) -> Owner:
    """Has the digest of each input and Variable that these stages read, directly or through other stages."""
    manifest, read = run.manifest, _paths_read(run, stages, further)
    variables = variables_of({path[1] for path in read if path[0] == "var"}, run.pipeline, manifest.variables)
    roots = {"input": run.input(), "var": variables}
    public = {"input": run.masked_input(), "var": {k: v for k, v in variables.items() if not is_sensitive(k)}}
    if (is_in_headers := read.pop(("input",), None)) is not None:  # A message can then name the one that differs.
        names = {*roots["input"], *(run.pipeline.spec.input or {}).get("properties", ())}
        read |= {("input", name): read.get(("input", name), True) and is_in_headers for name in names}
    values = {
        ".".join(path): content_digest(_value_at(public if is_in_headers else roots, path))
        for path, is_in_headers in sorted(read.items())
    }
    given = {f"input.{name}": digest for name, digest in manifest.input_digests.items()}
    given |= {f"var.{name}": content_digest(text) for name, text in manifest.variables.items()}
    return Owner(scope, values, None, given)


def inherits_unscoped(stored: Owner | None, now: Owner, scope: Tree) -> bool:
    """Whether the state from before there was a `scope` belongs to this run's value of it."""
    if stored is None or stored.scope is not None:
        return stored is None or stored.scope == now.scope
    names = {".".join(path[:2]) for path in references(scope)} & stored.given.keys()
    return not stored.differences(now)[0] and all(stored.given[name] == now.given.get(name) for name in names)


def _paths_read(run: Run, stages: Iterable[Stage], further: Iterable[Tree | None]) -> dict[Path, bool]:
    """The paths into `input` and `var`, and whether each reaches nothing but headers, where a secret may change."""
    found: dict[Path, bool] = {}
    to_do = [*_trees_of(stages, in_headers=False), *((tree, False) for tree in further if tree is not None)]
    followed: set[tuple[str, bool]] = set()
    while to_do:
        tree, in_headers = to_do.pop()
        for path in references(tree):
            if path[:1] in (("input",), ("var",)):
                found[path] = found.get(path, True) and in_headers
            elif path[:1] == ("stages",) and path[1] in run.pipeline.stages and (path[1], in_headers) not in followed:
                followed.add((path[1], in_headers))
                to_do += _trees_of(run.pipeline.stages[path[1]].family(), in_headers=in_headers)
    return found


def _trees_of(stages: Iterable[Stage], *, in_headers: bool) -> Iterator[tuple[Tree, bool]]:
    for stage in (each for each in stages if not _only_logs(each)):
        yield from ((tree, in_headers or name == "headers") for name, tree in _trees_used(stage).items())


def _trees_used(stage: Stage) -> dict[str, Tree]:
    """Without the `data` that a stage has by default and makes no use of, which is often the whole input."""
    trees = own_trees(stage)
    if "data" in trees and "data" not in stage.spec.config:
        if stage.component.compiles and isinstance(operation := Runtime(pathlib.Path()).bind(stage, Scope()), Compute):
            return {name: tree for name, tree in trees.items() if name not in stage.trees} | {"": operation.tree}
        if "args" in stage.spec.config:
            del trees["data"]
    return trees


def _value_at(value: object, path: Path) -> object:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _only_logs(stage: Stage) -> bool:
    return issubclass(stage.component, Logger)


def _what_it_does(stage: Stage) -> object:
    """A stage's definition without the ids in it, so that a new name or a further logger is no change."""
    definition = definition_of(stage, exclude_defaults=True)
    config = {key: value for key, value in stage.spec.config.items() if key not in ("loop_stages", "on_complete")}
    return definition | {"id": None, "depends_on": None, "config": config}
