"""What stages read, and from where their data comes."""

from collections.abc import Callable, Iterable

from airflow_batch.components.builtin.logger import Logger
from airflow_batch.expressions import Tree, references
from airflow_batch.pipeline.model import Pipeline, Stage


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
