"""What stages read, and from where their data comes."""

from collections.abc import Callable, Iterable

from airflow_batch.components.acknowledging import AcknowledgingSource, MessageSource
from airflow_batch.components.builtin.logger import Logger
from airflow_batch.expressions import Tree, references
from airflow_batch.expressions.references import Path
from airflow_batch.expressions.tree import SCOPE, Symbol
from airflow_batch.pipeline.model import Pipeline, Stage

_KEEP_ITEMS = ("filter", "sort", "distinct")
"""The components whose output is some of their `items`, each as it was."""


def own_trees(stage: Stage) -> dict[str, Tree]:
    """What a stage evaluates, short of its loop stages, by the key that holds it."""
    further = {"when": stage.when, "bulk.results": stage.bulk_results, "bulk.error": stage.bulk_error}
    further["expect"] = stage.guards
    return {**stage.trees, **{name: tree for name, tree in further.items() if tree is not None}}


def stages_read_by(trees: Iterable[Tree | None]) -> set[str]:
    return {path[1] for tree in filter(None, trees) for path in references(tree) if path[:1] == ("stages",)}


def reads_watermark(trees: Iterable[Tree | None]) -> bool:
    paths = (path for tree in filter(None, trees) for path in references(tree))
    return any(path[:2] in (("run",), ("run", "watermark")) for path in paths)


def watermark_readers(stages: Iterable[Stage]) -> list[Stage]:
    """Those of these stages and of their loop stages that read `run.watermark`, other than to log it."""
    members = (each for stage in stages for each in stage.family() if not issubclass(each.component, Logger))
    return [each for each in members if reads_watermark(own_trees(each).values())]


def sources_of(
    pipeline: Pipeline, trees: Iterable[Tree | None], passes_on: Callable[[Stage], bool] = lambda stage: True
) -> list[Stage]:
    """The stages outside loops whose data reaches these trees, in the order in which they run.

    The search goes on to the sources of a source only if that `passes_on` what it reads.
    """
    wanted, found = stages_read_by(trees), []
    for stage in reversed(list(pipeline.stages.values())):
        if stage.id in wanted:
            found.append(stage)
            members = (each for each in stage.family() if not issubclass(each.component, Logger))
            if passes_on(stage):
                wanted |= stages_read_by(tree for each in members for tree in own_trees(each).values())
    return found[::-1]


def derives_from_watermark(pipeline: Pipeline, tree: Tree) -> bool:
    return reads_watermark([tree]) or bool(watermark_readers(sources_of(pipeline, [tree])))


def acknowledges(stage: Stage) -> bool:
    """Whether it is a source that must be told when its records are done."""
    return issubclass(stage.component, AcknowledgingSource) and stage.component.acknowledges(stage.spec.config)


def hands_on_state(pipeline: Pipeline) -> bool:
    """Whether its runs depend on each other, so that only one may be under way."""
    return bool(pipeline.spec.watermark) or any(x.remembers or acknowledges(x) for x in pipeline.stages.values())


def queues_of(pipeline: Pipeline, tree: Tree) -> list[Stage]:
    """The sources of messages whose data reaches a tree."""
    return [each for each in sources_of(pipeline, [tree]) if issubclass(each.component, MessageSource)]


def projection_of(tree: Tree) -> tuple[str | None, bool]:
    """The stage over whose output the tree is a projection or a filter, if any, and whether the items stay as they are.

    Such a tree gives at most one item for each of that output's, in their order.
    """
    bound: dict[Symbol, Path | None] = {SCOPE: ()}

    def path_of(node: Tree) -> Path | None:
        if node.kind == "local":
            return bound.get(node.value)
        if node.kind not in ("field", "required") or (start := path_of(node.children[0])) is None:
            return None
        return (*start, node.value if node.kind == "field" else node.value[0])

    keeps_items = True
    while tree.kind in ("let", "each"):
        if tree.kind == "let":
            bound |= {name: path_of(value) for name, value in zip(tree.binds, tree.children, strict=False)}
            tree = tree.children[-1]
        else:
            tree, block = tree.children
            keeps_items &= block.children[1].kind == "local" and block.children[1].value is block.binds[0]
    path = path_of(tree) or ()
    return (path[1] if path[::2] == ("stages", "output") and len(path) == 3 else None), keeps_items


def origin_of_items(pipeline: Pipeline, given: Tree | Stage) -> Stage | None:
    """The source whose very messages are the items of this list, or of this stage's output, if they are."""
    if isinstance(given, Tree):
        stage_id, keeps_items = projection_of(given)
        return origin_of_items(pipeline, pipeline.stages[stage_id]) if stage_id and keeps_items else None
    if given.spec.component in _KEEP_ITEMS and "items" in given.trees:
        return origin_of_items(pipeline, given.trees["items"])
    return given if issubclass(given.component, MessageSource) else None
