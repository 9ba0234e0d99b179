"""Puts the stages of each included file in the place of its `include`, so that the engine sees ordinary stages.

An include `tax` becomes, in this order:

    tax__input    checks the input; in a loop, there is one such stage for each key that varies with the record
    tax__STAGE    the file's own stages
    tax           computes the file's result
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from hashlib import sha256
from typing import Any

from airflow_batch.components.base import Placement
from airflow_batch.components.builtin.approval import NO_APPROVAL_IN_ONE_TASK, Approval
from airflow_batch.expressions import Tree, has_template, literal, references, struct
from airflow_batch.expressions.tree import NOW, Symbol, invoke, path
from airflow_batch.pipeline.included_inputs import IncludedInput
from airflow_batch.pipeline.model import Pipeline, Stage
from airflow_batch.pipeline.nodes import MAX_STAGES
from airflow_batch.pipeline.problems import CannotContinueError, Problems
from airflow_batch.pipeline.renaming import Renaming
from airflow_batch.pipeline.structure import MAX_LOOP_NESTING
from airflow_batch.values import encode

SEPARATOR = "__"
"""Airflow allows no dot in the id of a task group."""

_RUN_ROOTS = ("input", "run", "var")
_ERRORS_SO_FAR = Tree("call", (path("record", "errors"),), "length")


def expand_includes(pipeline: Pipeline, problems: Problems) -> Pipeline:
    expansion = _Expansion(pipeline, problems)
    stages = {each.id: each for stage in pipeline.stages.values() for each in expansion.of(stage, 0)}
    for stage in stages.values():
        if stage.on_complete:
            on_complete = tuple(each for each in stages.values() if each.completes == stage.id)
            stages[stage.id] = replace(stage, on_complete=on_complete)
    return replace(pipeline, stages=stages, variables=expansion.variables)


class _Expansion:
    def __init__(self, pipeline: Pipeline, problems: Problems) -> None:
        self._problems, self._is_one_task = problems, pipeline.spec.tasks == "one"
        self._written = {spec.id: index for index, spec in enumerate(pipeline.spec.stages)}
        self._ids = set(self._written)
        self._outside_loops: set[str] = set()
        self.variables = dict(pipeline.variables)

    def of(self, stage: Stage, depth: int) -> list[Stage]:
        """The stages that take the place of one that stands within `depth` loops."""
        if depth == 0:
            self._outside_loops.add(stage.id)
        if stage.included:
            return [each for member in self._members(stage, stage.included) for each in self.of(member, depth)]
        if not stage.loop_stages:
            return [stage]
        if depth == MAX_LOOP_NESTING:
            raise self._refusal(stage.id, f"Loops are nested more than {MAX_LOOP_NESTING} deep.")
        loop_stages = tuple(each for member in stage.loop_stages for each in self.of(member, depth + 1))
        if depth == 0:  # Its on_complete stages are among the pipeline's own.
            return [replace(stage, loop_stages=loop_stages)]
        on_complete = tuple(each for member in stage.on_complete for each in self.of(member, depth))
        return [replace(stage, loop_stages=loop_stages, on_complete=on_complete)]

    def _members(self, include: Stage, included: Pipeline) -> list[Stage]:
        def renamed(stage_id: str) -> str:
            return f"{include.id}{SEPARATOR}{stage_id}"

        for name, is_required in included.variables.items():
            self.variables[name] = is_required or self.variables.get(name, False)
        for spec in included.spec.stages:
            self._claim(renamed(spec.id), include)
        in_loop = include.placement.in_loop
        entries, given, entered = (self._loop_entries if in_loop else self._entries)(include, IncludedInput(included))
        renaming = Renaming(given, renamed)
        members = []
        for stage in self._in_record_order(include, included) if in_loop else included.stages.values():
            member = _moved(stage, renaming, include)
            member = replace(member, when=_both(entered, member.when))
            if in_loop:
                members.append(self._into_loop(member, include))
            elif self._is_one_task and member.component is Approval:
                raise self._refusal(member.id, " ".join(NO_APPROVAL_IN_ONE_TASK))
            else:
                member = member.with_spec(airflow=_shared_arguments(include) | member.spec.airflow)
                members.append(replace(member, needs=member.needs | {entries[0].id}))
        result = _computing(include, renaming(included.result), included.spec.result or [*included.stages])
        needs = include.needs if in_loop else include.needs | {each.id for each in (*entries, *members)}
        config = struct({"path": literal(include.written("path")), "input": given})  # What a test's mock is given.
        return [*entries, *members, replace(result, argument=config, when=entered, needs=needs, guards=include.guards)]

    def _entries(self, include: Stage, contract: IncludedInput) -> tuple[list[Stage], Tree, Tree | None]:
        """The stage that comes first outside loops, the tree of the input, and the condition for the others to run."""
        entry_id, stored = self._fresh_id(include, "input"), dict[str, Tree]()

        def held(key: str, tree: Tree) -> Tree:
            paths = list(references(tree))
            if NOW in tree.free or all(each[0] == "stages" for each in paths):
                stored[key] = tree
                return path("stages", entry_id, "output", "input", key)
            # It may hold a secret, so it is only checked here. What it takes from stages is stored in its place.
            sources = Tree("list", tuple(path(*each[:3]) for each in paths if each[0] == "stages"))
            stored[key] = Tree("let", (tree, sources), binds=(Symbol(),))
            return tree

        given = _input_tree(include, contract, held)
        # The other stages' fingerprints follow this output, which must so change with any edit to the input.
        revision = sha256(encode([include.spec.config, contract.schema])).hexdigest()[:16]
        value = struct({"input": struct(stored), "revision": literal(revision)})
        entry = _computing(include, value).with_spec(id=entry_id, airflow=_shared_arguments(include))
        may_be_skipped = include.when is not None or include.completes
        return [entry], given, _has_run(entry_id) if may_be_skipped else None

    def _loop_entries(self, include: Stage, contract: IncludedInput) -> tuple[list[Stage], Tree, Tree | None]:
        """The same in a loop, where each input that varies is held in a local of the generated code."""
        entries: list[Stage] = []
        entered = None

        def entry(name: str, tree: Tree, when: Tree | None) -> Stage:
            stage = _computing(include, tree).with_spec(id=self._fresh_id(include, name), into=None)
            entries.append(replace(stage, when=when, sets_value=False))
            return entries[-1]

        # Where failed records may enter, the file's stages must still end at an error of their own.
        if include.spec.accept != "no_failures" or include.completes:
            start = entry("start", _ERRORS_SO_FAR, include.when)
            is_sound = Tree("equal", (path("stages", start.id, "output"), _ERRORS_SO_FAR))
            entered = _both(_has_run(start.id), is_sound)
        elif include.when is not None:
            entered = _has_run(entry("start", literal(True), include.when).id)

        def held(key: str, tree: Tree) -> Tree:
            if NOW not in tree.free and all(map(self._is_fixed, references(tree))):
                return tree
            return path("stages", entry("input" if key == "" else f"input_{key}", tree, entered).id, "output")

        return entries, _input_tree(include, contract, held), entered

    def _is_fixed(self, reference: tuple[str, ...]) -> bool:
        return reference[1] in self._outside_loops if reference[0] == "stages" else reference[0] in _RUN_ROOTS

    def _in_record_order(self, include: Stage, included: Pipeline) -> Iterator[Stage]:
        """In a loop, on_complete stages run right after their own loop, which must so wait for what they need."""
        stages = included.stages

        def leader(stage_id: str) -> str:
            return leader(loop) if (loop := stages[stage_id].completes) else stage_id

        sorter = TopologicalSorter[str]()
        for stage in stages.values():
            sorter.add(leader(stage.id), *sorted(set(map(leader, stage.needs)) - {leader(stage.id)}))
        try:
            return iter([stages[stage_id] for stage_id in sorter.static_order()])
        except CycleError:
            message = f"{included.path.name} cannot be in a loop: an on_complete stage there waits for a later stage."
            raise self._refusal(include.id, message) from None

    def _into_loop(self, stage: Stage, include: Stage) -> Stage:
        placement = Placement(in_loop=True)
        if stage.component.allowed == "outside_loops":
            raise self._refusal(stage.id, f"The {stage.spec.component} stage {stage.id!r} cannot be in a loop.")
        for _, message in stage.component.problems(stage.spec.config, placement):
            raise self._refusal(stage.id, f"The stage {stage.id!r} cannot be in a loop. {message}")
        return replace(
            stage.with_spec(accept=include.spec.accept, airflow={}),
            placement=placement,
            sets_value=False,
            needs=frozenset(),
            completes=stage.completes or include.completes,
            on_complete=tuple(self._into_loop(each, include) for each in stage.on_complete),
        )

    def _fresh_id(self, include: Stage, name: str) -> str:
        stage_id = f"{include.id}{SEPARATOR}{name}"
        while stage_id in self._ids:
            stage_id += "_"
        self._claim(stage_id, include)
        return stage_id

    def _claim(self, stage_id: str, include: Stage) -> None:
        if stage_id in self._ids:
            raise self._refusal(include.id, f"An included stage needs the id {stage_id!r}, which another stage has.")
        self._ids.add(stage_id)
        if len(self._ids) > MAX_STAGES:
            raise self._refusal(include.id, f"With what it includes, the pipeline has over {MAX_STAGES:,} stages.")

    def _refusal(self, stage_id: str, message: str) -> CannotContinueError:
        """The problem is put at the stage of the pipeline's own file that this one comes from."""
        origins = (each for each in self._written if f"{stage_id}{SEPARATOR}".startswith(f"{each}{SEPARATOR}"))
        return self._problems.fatal(("stages", self._written[max(origins, key=len)]), message)


def _input_tree(include: Stage, contract: IncludedInput, held: Callable[[str, Tree], Tree]) -> Tree:
    """The checked input with its defaults. `held` gives the tree by which to read a key's value, or with "" all."""
    given = include.trees.get("input", literal({}))
    if not (contract.is_key_by_key and isinstance(written := include.written("input"), dict)):
        return held("", invoke(contract.whole, given))
    if not has_template(written):
        return literal(contract.whole(written))
    members = {}
    for key, tree in given.members.items():
        check = contract.check_of(key)
        members[key] = held(key, invoke(check, tree) if check else tree)
    return struct(members | {key: literal(value) for key, value in contract.defaults().items() if key not in members})


def _moved(stage: Stage, renaming: Renaming, include: Stage) -> Stage:
    """A stage of the included file, as a stage of the including one."""
    assert include.included
    renamed = renaming.stage_id
    return replace(
        stage.with_spec(id=renamed(stage.id)).with_trees(renaming),
        folder=include.included.folder,
        included_by=(*include.included_by, include.id),
        loop_stages=tuple(_moved(each, renaming, include) for each in stage.loop_stages),
        on_complete=tuple(_moved(each, renaming, include) for each in stage.on_complete),
        completes=stage.completes and renamed(stage.completes),
        needs=frozenset(map(renamed, stage.needs)),
    )


def _computing(include: Stage, value: Tree, result: Any = None) -> Stage:
    """A stage whose output is `value`. Fingerprints are made of specs, so its own tells what that depends on."""
    assert include.included
    config = {**include.spec.config, "declared": include.included.spec.input, "result": result}
    trees = {"value": value}
    return replace(include.with_spec(config=config), trees=trees, argument=struct(trees), included=None, guards=None)


def _shared_arguments(include: Stage) -> dict[str, Any]:
    """The operator arguments of all the tasks that an include becomes. Only the last one updates its assets."""
    return {name: value for name, value in include.spec.airflow.items() if name != "outlets"}


def _has_run(stage_id: str) -> Tree:
    return Tree("not", (Tree("equal", (path("stages", stage_id, "output"), literal(None))),))


def _both(first: Tree | None, second: Tree | None) -> Tree | None:
    return Tree("and", (first, second)) if first and second else first or second
