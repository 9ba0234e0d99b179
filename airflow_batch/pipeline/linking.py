"""Runs every check on a document, and links its stages into a `Pipeline`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from airflow_batch.components.base import Component
from airflow_batch.components.builtin.approval import NO_APPROVAL_IN_ONE_TASK, Approval
from airflow_batch.components.builtin.include import Include
from airflow_batch.expressions import (
    Tree,
    has_template,
    literal,
    parse_condition,
    parse_expression,
    parse_template,
    references,
    struct,
    with_time_limit,
)
from airflow_batch.pipeline.configs import check_config, parse_fields
from airflow_batch.pipeline.guards import parse_guards
from airflow_batch.pipeline.included_inputs import IncludedInput
from airflow_batch.pipeline.inputs import check_schemas, declared_inputs
from airflow_batch.pipeline.model import Pipeline, Stage
from airflow_batch.pipeline.nodes import StageNode, read_stages
from airflow_batch.pipeline.problems import Problems
from airflow_batch.pipeline.references import ReferenceChecker
from airflow_batch.pipeline.rules import calls_per_second, violations
from airflow_batch.pipeline.schedules import check_schedule
from airflow_batch.pipeline.shapes import salvage
from airflow_batch.pipeline.spec import PipelineSpec
from airflow_batch.pipeline.structure import Structure
from airflow_batch.schemas import Location
from airflow_batch.values import kind_of

Includer = Callable[[str, Location], Pipeline | None]
"""Gives the pipeline at a path that is written at some place, or reports why it cannot."""


def link(document: Any, name: str, path: Path, text: str, problems: Problems, include: Includer) -> Pipeline:
    """The pipeline, which is of use only if there are no problems. Its includes are not yet expanded."""
    spec, invalid, nodes = _read(document, problems)
    check_schedule(spec, invalid, problems)
    inputs = declared_inputs(spec.input) if check_schemas(spec, problems) else None
    if not nodes:
        return Pipeline(name, path, text, spec, {}, literal(None))
    for node in nodes:
        check_config(node, problems)
        if spec.tasks == "one" and node.spec.airflow:
            message = 'With "tasks": "one", a stage has no task of its own.'
            problems.add(node.at("airflow"), message, "Move these arguments to the pipeline's airflow.default_args.")
        if spec.tasks == "one" and node.model is Approval:
            problems.add(node.at("component"), *NO_APPROVAL_IN_ONE_TASK)
    structure = Structure(nodes, problems)
    structure.adopt_alerts(spec.on_failed_records)
    checker = ReferenceChecker(structure, inputs, has_watermark=spec.watermark is not None or "watermark" in invalid)
    unlinked = {node: _parse_stage(node, replace(checker, stage=node)) for node in nodes}
    for node in nodes:
        if node.model is Include and not node.invalid_config:
            unlinked[node] = replace(unlinked[node], included=_included(node, include, problems))
    if "result" in spec.model_fields_set:
        result = checker.template(spec.result, ("result",))
    else:
        last = next(node for node in reversed(nodes) if node.owner is None and not node.is_alert)
        result = parse_template(f'{{{{ stages."{last.id}".output }}}}')
    watermark_next = checker.template(spec.watermark.next, ("watermark", "next")) if spec.watermark else None
    watermark_scope = _watermark_scope(spec, checker, problems)
    extras = tuple(_extras(spec, checker, problems))

    @cache
    def linked(node: StageNode) -> Stage:
        loop_stages, on_complete = tuple(map(linked, node.loop_stages)), tuple(map(linked, node.on_complete))
        return replace(unlinked[node], loop_stages=loop_stages, on_complete=on_complete, needs=frozenset(node.needs))

    stages = {node.id: linked(node) for node in structure.ordered()}
    return Pipeline(
        name,
        path,
        text,
        spec,
        stages,
        result,
        watermark_next,
        watermark_scope,
        extras=extras,
        variables=checker.variables,
    )


def _extras(spec: PipelineSpec, checker: ReferenceChecker, problems: Problems) -> Iterator[Tree]:
    assets = [each.asset for each in spec.publish]
    for index, each in enumerate(spec.publish):
        if has_template(each.asset):
            message = "Airflow must know an asset before any run, so it cannot be a template."
            problems.add(("publish", index, "asset"), message, "Put what varies in `extra`.")
        elif each.asset in assets[:index]:
            problems.add(("publish", index, "asset"), "A run updates an asset once.", "Join the two `extra`s.")
        is_template = isinstance(each.extra, str) and has_template(each.extra)
        if not (is_template or isinstance(each.extra, dict | None)):
            problems.add(("publish", index, "extra"), "It must be an object.", 'Write it like {"path": "{{ ... }}"}.')
        yield checker.template(each.extra, ("publish", index, "extra"))


def _watermark_scope(spec: PipelineSpec, checker: ReferenceChecker, problems: Problems) -> Tree | None:
    if spec.watermark is None or spec.watermark.scope is None:
        return None
    tree = checker.template(spec.watermark.scope, at := ("watermark", "scope"))
    if any(path[:1] == ("stages",) or path[:2] == ("run", "watermark") for path in references(tree)):
        problems.add(at, "The scope chooses the watermark before any stage runs.", "Make it from `input` or `var`.")
    return tree


def _read(document: Any, problems: Problems) -> tuple[PipelineSpec, set[str], list[StageNode]]:
    if not isinstance(document, dict):
        message = f"A pipeline must be an object, but this is of type {kind_of(document)}."
        raise problems.fatal((), message, 'Write {"stages": [...]}.')
    nodes = []
    if isinstance(document.get("stages"), list):
        nodes = read_stages(document["stages"], problems)
        document = {**document, "stages": [node.spec for node in nodes]}
    stand_ins = {"stages": [{"id": "none", "component": ""}]}
    return *salvage(PipelineSpec, document, stand_ins, (), problems), nodes


def _included(node: StageNode, include: Includer, problems: Problems) -> Pipeline | None:
    config, at = node.spec.config, node.at("config", "path")
    if any(Include.problems(config, node.placement)) or (included := include(config["path"], at)) is None:
        return None
    if included.spec.watermark:
        message = f"{included.path.name} has a watermark, which only the pipeline that is run can keep."
        problems.add(at, message, "Move it here, and pass run.watermark as an input.")
    if included.spec.on_failed_records:
        message = f"{included.path.name} has on_failed_records, which only the pipeline that is run can have."
        problems.add(at, message, "Move those stages here.")
    if isinstance(written := config.get("input", {}), dict):
        for place, message, suggestion in IncludedInput(included).mistakes(written):
            problems.add(node.at("config", "input", *place), message, suggestion)
    return included


def _parse_stage(node: StageNode, checker: ReferenceChecker) -> Stage:
    spec, structure = node.spec, checker.structure
    structure.follow_depends_on(node)
    parse_fields(node, checker)
    for at, message, suggestion in violations(node):
        structure.problems.add(node.at(*at), message, suggestion)

    def of_bulk(key: str) -> Tree | None:
        text = getattr(spec.bulk, key, None)
        if text is None and key == "results" and spec.bulk and spec.into is not None:
            text = "@"  # Each record needs a result of its own, so the output must be the list of them.
        return (
            None if text is None else replace(checker, group=True).parse(parse_expression, text, node.at("bulk", key))
        )

    parse_when = literal if isinstance(spec.when, bool) else parse_condition
    when = None if spec.when is None else checker.parse(parse_when, spec.when, node.at("when"))
    if node.is_alert:
        has_failures = parse_condition("run.failed.count > 0")
        when = Tree("and", (has_failures, when)) if when else has_failures
    stage = Stage(
        spec,
        node.model or Component,  # An unknown component has been reported, so this stage will never run.
        node.placement,
        node.trees,
        struct(node.arguments),
        when=when,
        calls_per_second=calls_per_second(spec.rate) if spec.rate else None,
        guards=parse_guards(node, checker),
        bulk_results=of_bulk("results"),
        bulk_error=of_bulk("error"),
        completes=node.completes.id if node.completes else None,
        is_alert=node.is_alert,
    )
    # A call can be given up on another thread, but only the expression itself can end its regular expression.
    return stage.with_trees(lambda tree: with_time_limit(tree, spec.timeout)) if spec.timeout else stage
