"""A stage's config: its types are checked, and each field is parsed as its mark says."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from airflow_batch.components.base import DefaultsToCurrent, Expression, Joined, Verbatim
from airflow_batch.expressions import (
    Tree,
    has_template,
    literal,
    parse_condition,
    parse_expression,
    parse_template,
    quote,
    references,
    struct,
)
from airflow_batch.expressions.tree import ROOT
from airflow_batch.pipeline.nodes import StageNode
from airflow_batch.pipeline.problems import Problems
from airflow_batch.pipeline.references import ReferenceChecker
from airflow_batch.pipeline.shapes import check_shape, fields_of, models_in
from airflow_batch.schemas import Location


def mark_of(field: FieldInfo) -> Verbatim | Expression | Joined | None:
    return next((mark for mark in field.metadata if isinstance(mark, Verbatim | Expression | Joined)), None)


def defaults_to_current(field: FieldInfo) -> bool:
    return any(isinstance(mark, DefaultsToCurrent) for mark in field.metadata)


def check_config(node: StageNode, problems: Problems) -> None:
    if node.model is None:
        return
    fields = fields_of(node.model)
    if "config" in node.invalid:
        node.invalid_config = set(fields)
        return
    excused = partial(_left_to_run_time, fields)
    node.invalid_config = check_shape(node.model, node.spec.config, node.at("config"), problems, excused)
    if node.is_loop and isinstance(node.setting("variables"), str):
        message = "The names of variables cannot come from a template."
        problems.add(node.at("config", "variables"), message, 'Write {"name": "{{ ... }}"}.')
        node.invalid_config.add("variables")


def _left_to_run_time(fields: dict[str, FieldInfo], error: ErrorDetails) -> bool:
    """Whether the error is about a template, whose value is checked when the stage runs."""
    kind, value = error["type"], error["input"]
    if kind in ("missing", "extra_forbidden"):
        return False
    field = fields.get(str(error["loc"][0])) if error["loc"] else None
    if field and isinstance(mark_of(field), Verbatim | Expression):
        return False
    if kind.endswith("_type"):  # Only a string that is one whole template can become another type.
        return isinstance(value, str) and value.startswith("{{") and value.endswith("}}")
    return has_template(value)


def parse_fields(node: StageNode, checker: ReferenceChecker) -> None:
    """Fills in the node's `trees` and `arguments`."""
    checker = replace(checker, group=node.sees_group, in_call=True)
    for key, field in fields_of(node.model).items() if node.model else ():
        if key in node.invalid_config:
            continue
        if key not in node.spec.config:
            if defaults_to_current(field):
                node.trees[key] = node.arguments[key] = parse_template(f"{{{{ {_current(node)} }}}}")
            continue
        written, at = node.spec.config[key], node.at("config", key)
        if node.is_loop and key == "label":
            node.trees[key] = replace(checker, labels=True).template(written, at)
            continue
        if node.is_loop and isinstance(mark_of(field), Expression) and has_template(written):
            problem = f"`{key}` is an expression over the item, not a template."
            checker.structure.problems.add(at, problem, f'For the item\'s field id, write "{key}": "id".')
            continue
        match mark := mark_of(field):
            case Verbatim():
                tree = argument = literal(written)
            case Expression():
                tree, argument = _expressions(written, at, mark, checker, _verbatim_keys(field))
            case Joined(join, roots) if roots:
                tree = replace(checker, further_roots=roots).template(written, at, join)
                argument = literal(written) if any(path and path[0] in roots for path in references(tree)) else tree
            case _:
                tree = argument = checker.template(written, at, mark.join if mark else None)
        node.trees[key], node.arguments[key] = tree, argument


def _current(node: StageNode) -> str:
    if node.loop:
        return "records" if node.sees_group else "record.value"
    depends_on = node.spec.depends_on
    return f"stages.{json.dumps(depends_on[0])}.output" if len(set(depends_on)) == 1 else "input"


def _parser(mark: Expression) -> Callable[[str], Tree]:
    if mark.roots is not None:
        return partial(parse_condition, roots=mark.roots)
    return mark.parse or parse_expression


def _verbatim_keys(field: FieldInfo) -> set[str]:
    """The members of an object of expressions that are none themselves."""
    members = (member for model in models_in(field.annotation) for member in fields_of(model).items())
    return {key for key, member in members if isinstance(mark_of(member), Verbatim)}


def _expressions(
    written: Any, at: Location, mark: Expression, checker: ReferenceChecker, verbatim: Collection[str] = ()
) -> tuple[Tree, Tree]:
    """The field's tree, and its part of the argument, in which expressions stay unevaluated."""
    if isinstance(written, str):
        tree = replace(checker, further_roots=mark.roots or ()).parse(_parser(mark), written, at)
        for name in dict.fromkeys(path[0] for path in references(tree, ROOT) if path) if mark.fields else ():
            if name not in mark.fields:
                message = f"This expression's root has no {name!r}, only {', '.join(mark.fields)}."
                checker.structure.problems.add(at, message, f"Did you mean {mark.fields[-1]}.{name}?")
        return tree, quote(tree)
    if isinstance(written, dict):
        tree = struct(
            {
                key: literal(member) if key in verbatim else _expressions(member, (*at, key), mark, checker)[1]
                for key, member in written.items()
            }
        )
        return tree, tree
    if isinstance(written, list):
        members = [_expressions(member, (*at, place), mark, checker)[1] for place, member in enumerate(written)]
        tree = Tree("list", tuple(members))
        return tree, tree
    return literal(written), literal(written)
