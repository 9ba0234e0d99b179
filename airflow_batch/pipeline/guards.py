"""Parses a stage's `expect`, and the `cost` of its `budget`."""

from dataclasses import replace
from functools import partial

from airflow_batch.errors import did_you_mean
from airflow_batch.expressions import Tree, literal, parse_condition, quote, references, struct
from airflow_batch.expressions.tree import ROOT, SCOPE, invoke, path
from airflow_batch.pipeline.expectations import Expectation
from airflow_batch.pipeline.nodes import StageNode
from airflow_batch.pipeline.references import ReferenceChecker, stats_of
from airflow_batch.pipeline.spec import Budget, ExpectedSchema
from airflow_batch.schemas import Location, Schema, SchemaError, json_path

_OUTCOME = ("output", "stats")


def parse_guards(node: StageNode, checker: ReferenceChecker) -> Tree | None:
    """A struct of `checks`, the stage's list of `expectations.Check`, and `cost`, a formula over its outcome or null.

    It is None for a stage that has neither.
    """
    expect, budget = node.spec.expect, node.spec.budget
    checker = replace(checker, group=node.placement.bulk, further_roots=_OUTCOME, in_call=True)
    if isinstance(expect, list):
        checks = [_check(each, node.at("expect", place), node, checker) for place, each in enumerate(expect)]
    else:
        checks = [] if expect is None else [_check(expect, node.at("expect"), node, checker)]
    cost = None
    if isinstance(budget, Budget) and budget.cost is not None:
        cost = quote(_over_outcome(budget.cost, node.at("budget", "cost"), node, checker))
    return struct({"checks": Tree("list", tuple(checks)), "cost": cost or literal(None)}) if checks or cost else None


def _check(written: str | ExpectedSchema, at: Location, node: StageNode, checker: ReferenceChecker) -> Tree:
    schema = None
    if isinstance(written, ExpectedSchema):
        try:
            schema = Schema(written.json_schema)
        except SchemaError as error:
            checker.structure.problems.add((*at, "schema", *error.location), str(error))
        written, at = written.of, (*at, "of")
    tree = _over_outcome(written, at, node, checker)
    found = [(names, start) for start in (ROOT, SCOPE) for names in references(_with_roots_in_place(tree), start)]
    # An object that is only tested for null on the way to one of its fields would bury that field in the message.
    around = {names[:length] for names, _ in found for length in range(len(names))}
    read = {json_path(names): path(*names, start=start) for names, start in found if names and names not in around}
    expectation = Expectation(written, tuple(read), schema)
    return invoke(expectation.bound, *map(quote, [tree, *read.values(), *_sides(tree)]))


def _over_outcome(text: str, at: Location, node: StageNode, checker: ReferenceChecker) -> Tree:
    tree = checker.parse(partial(parse_condition, roots=_OUTCOME), text, at)
    for names in references(_with_roots_in_place(tree), ROOT):
        if names[:1] != ("stats",) or node.model is None:
            continue
        if "stats" not in node.model.reports:
            checker.structure.problems.add(at, f"A {node.kind} stage has no stats.", "Use `output`.")
        elif node.is_loop and names[1:] and names[1] not in (known := stats_of(node)):
            checker.structure.problems.add(at, f"stats.{names[1]} does not exist.", did_you_mean(names[1], known))
    return tree


def _with_roots_in_place(tree: Tree) -> Tree:
    """The tree with the outcome's roots read from its root directly, so that `references` finds their paths."""
    return _rooted(tree, set())


def _rooted(tree: Tree, aliases: set[object]) -> Tree:
    if not tree.children:
        return tree
    first = tree.children[0]
    is_scope = first.kind == "extend" or (first.kind == "local" and first.value in aliases)
    if is_scope and tree.kind == "field" and tree.value in _OUTCOME:
        return path(tree.value, start=ROOT)
    if is_scope and tree.kind == "let":
        aliases = {*aliases, tree.binds[0]}
    return tree if tree.kind == "extend" else tree.over([_rooted(child, aliases) for child in tree.children])


def _sides(tree: Tree) -> list[Tree]:
    """The two sides of a comparison. Of `a || b` they are those of `b`, as `a` is then mostly an exemption."""
    if tree.kind == "let":
        return [tree.over([*tree.children[:-1], side]) for side in _sides(tree.children[-1])]
    if tree.kind == "or":
        return _sides(tree.children[1])
    return list(tree.children) if tree.kind in ("order", "equal") else []
