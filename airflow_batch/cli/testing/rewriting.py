"""The means by which `try` and `test` change a pipeline that has been linked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from airflow_batch.components.base import Component, Expression, Joined, Operation, StageContext
from airflow_batch.expressions import Tree, literal, struct
from airflow_batch.formats.paths import join_path, join_pattern
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.pipeline.configs import defaults_to_current, mark_of
from airflow_batch.pipeline.shapes import fields_of

_LONGEST_POLL_SECONDS = 10


def rewritten(pipeline: Pipeline, change: Callable[[Stage], Stage]) -> Pipeline:
    """The pipeline with `change` made to every stage, and to a loop after its own stages."""

    def whole(stage: Stage) -> Stage:
        on_complete = tuple(map(whole, stage.on_complete)) if stage.placement.in_loop else stage.on_complete
        return change(replace(stage, loop_stages=tuple(map(whole, stage.loop_stages)), on_complete=on_complete))

    return replace(pipeline, stages={stage.id: whole(stage) for stage in pipeline.stages.values()})


def all_stages(pipeline: Pipeline) -> Iterator[Stage]:
    return (member for stage in pipeline.stages.values() for member in stage.family())


def with_members(stage: Stage, **members: Any) -> Stage:
    """The stage with a subclass of its component that has these methods and class variables."""
    component = stage.component
    return replace(stage, component=type(component.__name__, (component,), {"__module__": __name__, **members}))


def standing_in(stage: Stage, bind: Callable[[StageContext], Operation]) -> Stage:
    """The stage with `bind` in place of its component's. Nothing of the component is set up, imported or called."""
    functions: dict[str, Any] = {"bind": bind, "has_hooks": Component.has_hooks, "leaves_value": Component.leaves_value}
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return with_members(replace(stage, calls_per_second=None), runner=Component.runner, compiles=False, **methods)


def with_fields(stage: Stage, trees: Mapping[str, Tree]) -> Stage:
    """The stage with these trees for fields of its config."""
    return replace(stage, trees={**stage.trees, **trees}, argument=struct({**stage.argument.members, **trees}))


def with_settings(stage: Stage, **values: Any) -> Stage:
    """The stage as if its config had these values."""
    stage = stage.with_spec(config=stage.spec.config | values)
    return with_fields(stage, {key: literal(value) for key, value in values.items()})


def observable(stage: Stage) -> Stage:
    """The stage with its calls made one at a time, and with no long wait for anything."""
    fields, config = fields_of(stage.component), stage.spec.config
    if stage.loop_stages:
        return with_settings(stage, max_parallel=1, outage_timeout=0)
    if "wait" in config and file_fields(stage):
        stage = with_settings(stage, wait=0)
    if "until" in config and "give_up_after" in fields:
        stage = with_settings(stage, give_up_after=_LONGEST_POLL_SECONDS)
    return stage


def file_fields(stage: Stage) -> dict[str, bool]:
    """The given fields that name files, and whether each is a glob, which is only read."""
    marks = {key: mark_of(field) for key, field in fields_of(stage.component).items() if key in stage.spec.config}
    joins = {key: mark.join for key, mark in marks.items() if isinstance(mark, Joined)}
    return {key: join is join_pattern for key, join in joins.items() if join in (join_path, join_pattern)}


def given_config(stage: Stage) -> Tree:
    """Evaluates to the config that a call is given, as JSON: its expressions stay text."""
    members = dict(stage.argument.members)
    for key, field in fields_of(stage.component).items():
        if key in stage.spec.config and isinstance(mark_of(field), Expression):
            members[key] = literal(stage.spec.config[key])
        elif defaults_to_current(field) and key not in stage.spec.config and "args" in stage.spec.config:
            members.pop(key, None)
    return struct(members)
