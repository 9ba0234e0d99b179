"""What `try` and `test` both need to know of a pipeline's stages, and what both stand in for."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from airflow_batch.components.base import Expression, Joined
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.components.builtin.read_file import join_patterns
from airflow_batch.engine.observer import StandIn, StandIns
from airflow_batch.expressions import Tree, literal, struct
from airflow_batch.expressions.tree import invoke
from airflow_batch.formats.paths import join_path, join_pattern
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.pipeline.configs import defaults_to_current, mark_of
from airflow_batch.pipeline.shapes import fields_of

_LONGEST_POLL_SECONDS = 10


class Rehearsal(StandIns):
    """Has calls made one at a time, with no long wait for anything. A subclass chooses the rest for each stage."""

    def __init__(self, pipeline: Pipeline, choose: Callable[[Stage], StandIn]) -> None:
        chosen = {stage: choose(stage) for stage in all_stages(pipeline)}
        self._by_id = {
            stage.id: replace(each, fields={**_impatient(stage), **each.fields}) for stage, each in chosen.items()
        }

    def of(self, stage: Stage) -> StandIn:
        return self._by_id[stage.id]

    def config(self, loop: Stage, config: ForEach) -> ForEach:
        return config.model_copy(update={"max_parallel": 1, "outage_timeout": 0})


def _impatient(stage: Stage) -> dict[str, Tree]:
    config, fields = stage.spec.config, {}
    if "wait" in config and file_fields(stage):
        fields["wait"] = literal(0)
    if "until" in config and "give_up_after" in fields_of(stage.component):
        fields["give_up_after"] = literal(_LONGEST_POLL_SECONDS)
    return fields


def all_stages(pipeline: Pipeline) -> Iterator[Stage]:
    return (member for stage in pipeline.stages.values() for member in stage.family())


def file_fields(stage: Stage) -> dict[str, bool]:
    """The given fields that name files, and whether each is a glob, which is only read."""
    marks = {key: mark_of(field) for key, field in fields_of(stage.component).items() if key in stage.spec.config}
    joins = {key: mark.join for key, mark in marks.items() if isinstance(mark, Joined)}
    return {
        key: join is not join_path for key, join in joins.items() if join in (join_path, join_pattern, join_patterns)
    }


def changed_paths(stage: Stage, change: Callable[[str, str], str]) -> dict[str, Tree]:
    """The fields that name files, with `change` made to each path, given the field's key and the path."""

    def changed(key: str, template: Tree) -> Tree:
        def each(paths: Any) -> Any:
            return [change(key, path) for path in paths] if isinstance(paths, list) else paths and change(key, paths)

        if template.kind != "invoke":
            return invoke(each, template)
        # The tree calls a function with the pieces of the path, which a component may look at, so they stay.
        return replace(template, value=lambda *pieces: each(template.value(*pieces)))

    return {key: changed(key, stage.trees[key]) for key in file_fields(stage)}


def given_config(stage: Stage) -> Tree:
    """Evaluates to the config that a call is given, as JSON: its expressions stay text."""
    members = dict(stage.argument.members)
    for key, field in fields_of(stage.component).items():
        if key in stage.spec.config and isinstance(mark_of(field), Expression):
            members[key] = literal(stage.spec.config[key])
        elif defaults_to_current(field) and key not in stage.spec.config and "args" in stage.spec.config:
            members.pop(key, None)
    return struct(members)
