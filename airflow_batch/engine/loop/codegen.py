"""Writes a loop's stages as Python, so that a record passes through all of them in one function.

Bulk stages cut the stages into sections. The first section takes records from a block, and each further one from the
bulk stage before it. For one `json_transform`, the only section is in essence:

    async def section(loop, block, source):
        for position, item in source:
            try:
                value = {**item, "total": ...}
            except Exception as error:
                errors = loop.note(errors, "stage-id", error, block, position)
            ...
"""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from airflow_batch.components.base import FILTERED_OUT, UNCHANGED, Assign, Call, Compute, Gate
from airflow_batch.engine.calls.executors import ThreadExecutor
from airflow_batch.engine.loop.body import RECORDS, Body, BoundStage, Nested, tree_of
from airflow_batch.engine.loop.bulk import BulkStage, OverGroup, WaitingRecord
from airflow_batch.engine.loop.into import IntoError
from airflow_batch.engine.loop.partial import AddKeys, PartialLoop
from airflow_batch.engine.loop.tracking import NOT_RECALLED
from airflow_batch.expressions import Program, Tree
from airflow_batch.lists.partial import PartialRecords
from airflow_batch.stats import FILTERED, SUCCEEDED

Section = Callable[[Any, Any, Any], Awaitable[bool | None]]
"""Takes the loop, a block if it is the first section, and records. Returns true if it has used them all."""
NestedRunner = Callable[[Body], Callable[..., Awaitable[Any]]]


@dataclass(frozen=True)
class CompiledLoop:
    """A body, ready to run: `sections[0]`, `bulks[0]`, `sections[1]` and so on."""

    body: Body
    sections: list[Section]
    bulks: list[BulkStage]
    sets_variables_ahead: bool
    """Whether a variable is set before a bulk stage, where the record can still fail after later ones have run."""


def compile_body(body: Body, nested_runner: NestedRunner, partial: PartialLoop | None = None) -> CompiledLoop:
    sections: list[Section] = []
    bulks: list[BulkStage] = []
    earlier: list[BoundStage] = []
    stages: list[BoundStage] = []
    for stage in [*body.stages, None]:
        if stage is not None and stage.stage.spec.bulk is None:
            stages.append(stage)
            continue
        bulk = _bulk_stage(body, stage) if stage else None
        sections.append(_SectionWriter(body, earlier, stages, nested_runner).write(stage, bulk, len(bulks)))
        if stage and bulk:
            bulks.append(bulk)
            earlier, stages = [*earlier, *stages, stage], []
    if partial:
        sections = [_either(_SectionWriter(body, [], partial.stages, nested_runner).write(None, None, 0), *sections)]
    return CompiledLoop(body, sections, bulks, bool(_assigned(earlier)))


def _either(partial: Section, plain: Section) -> Section:
    def section(loop: Any, block: Any, source: Any) -> Awaitable[bool | None]:
        return (partial if isinstance(block.items, PartialRecords) else plain)(loop, block, source)

    return section


def _bulk_stage(body: Body, bound: BoundStage) -> BulkStage:
    def over_group(tree: Tree | None) -> Any:
        if tree is None:
            return None
        program = Program()
        with program.block(f"def over_group({RECORDS}, outer):"):
            program.line(f"{_tuple(body.outer)} = outer")
            program.line(f"return {program.value(tree)}")
        return program.build("over_group")

    argument: OverGroup | None
    if isinstance(call := bound.operation, Compute):
        compute = over_group(call.tree)
        call = Call(lambda group: body.runtime.lists.evaluated(compute(*group)), call.tree)
        argument = lambda *group: group  # noqa: E731
    else:
        assert isinstance(call, Call)
        argument = None if call.per_record else over_group(call.argument)
    caller = body.runtime.caller(bound.stage, call)
    results, error = over_group(bound.bulk_results), over_group(bound.bulk_error)
    return BulkStage(
        bound.stage,
        caller,
        argument,
        results,
        error,
        follows_nested=body.follows_nested(bound) if body.recalls_calls else None,
    )


def _tuple(names: Sequence[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _assigned(stages: Sequence[BoundStage]) -> set[str]:
    return {
        each.operation.name
        for stage in stages
        for each in [stage, *stage.on_complete]
        if isinstance(each.operation, Assign)
    }


def _may_be_slow(operation: Compute | Gate | Assign) -> bool:
    """Of all that an expression does, only a regular expression can take far longer than its input is long."""
    return any(node.kind == "call" and node.value in ("matches", "extract") for node in tree_of(operation).walk())


def _takes_no_time(bound: BoundStage) -> bool:
    """Whether the stage neither waits nor goes through a list, so that a whole block takes about a millisecond."""
    operation = bound.operation
    if isinstance(operation, Call | Nested) or bound.stage.calls_per_second or _may_be_slow(operation):
        return False
    trees = filter(None, (tree_of(operation), bound.when))
    return all(node.kind not in ("block", "quote") for tree in trees for node in tree.walk())


class _SectionWriter:
    def __init__(self, body: Body, earlier: list[BoundStage], stages: list[BoundStage], nested: NestedRunner) -> None:
        self._body, self._earlier, self._stages, self._nested_runner = body, earlier, stages, nested
        self._program = Program()
        self._line, self._block, self._constant = self._program.line, self._program.block, self._program.constant
        self._may_have_failed = bool(earlier) or body.is_tracked
        self._has_bulk = any(stage.stage.spec.bulk for stage in body.stages)

    def write(self, ahead: BoundStage | None, bulk: BulkStage | None, number: int) -> Section:
        body = self._body
        with self._block("async def section(loop, block, source):"):
            self._line(f"{_tuple(body.outer)} = loop.outer")
            if not self._has_bulk and all(map(_takes_no_time, self._stages)):
                self._program.fix_clock()
            with self._each_waiting_record() if self._earlier else self._each_new_record():
                self._load_variables()
                for stage in self._stages:
                    with self._for_accepted(stage):
                        self._stage(stage)
                    self._tell_end(stage)
                if ahead and bulk:
                    self._join_group(ahead, bulk, number)
                else:
                    self._finish(SUCCEEDED)
        section: Section = self._program.build("section")
        return section

    @contextmanager
    def _each_new_record(self) -> Iterator[None]:
        body = self._body
        self._line("start, marks, results, reached = block.start, block.marks, block.results, block.stages")
        self._line(f"no_errors = {self._constant([])}")
        with self._block(f"for position, {body.item} in source:"):
            self._line(f"{body.value} = {body.item}")
            self._line(f"{body.errors} = no_errors")
            if body.index in body.reads:
                self._line(f"{body.index} = start + position")
            if body.key in body.reads:
                self._line(f"{body.key} = loop.key(block, position)")
            if body.change in body.reads:
                self._line(f"{body.change} = block.changes.get(position, 'added')")
            if body.is_tracked:
                self._line("tracked = loop.begin(block, position)")
                with self._block("if position in block.rejected:"):
                    arguments = f"{self._constant(body.loop.id)}, block.rejected[position], block, position"
                    self._line(f"{body.errors} = loop.note({body.errors}, {arguments})")
            for name in self._outputs(body.stages):
                self._line(f"{name} = None")
            yield
        self._line("return True")

    @contextmanager
    def _each_waiting_record(self) -> Iterator[None]:
        body = self._body
        with self._block("for record in source:"):
            self._line("block, position = record.block, record.position")
            self._line("marks, results, reached, tracked = block.marks, block.results, block.stages, record.tracked")
            self._line(f"{_tuple(self._carried())} = record.carried")
            self._line(f"{body.value}, {body.errors} = record.value, record.errors")
            self._line(f"{self._earlier[-1].locals['output']} = record.output")
            self._tell_end(self._earlier[-1])
            yield

    def _outputs(self, stages: list[BoundStage]) -> list[str]:
        names = (name for stage in stages for each in [stage, *stage.on_complete] for name in each.locals.values())
        return [name for name in names if name in self._body.reads]

    def _carried(self) -> list[str]:
        body = self._body
        return sorted((body.reads & body.own) - {body.value, body.errors, RECORDS})

    def _load_variables(self) -> None:
        # A variable that only earlier sections set keeps this record's value, though later records have run ahead.
        carried = _assigned(self._earlier) - _assigned(self._stages)
        if self._has_bulk:
            assigned = [n for n, name in enumerate(self._body.variables) if name in _assigned(self._stages)]
            own = "".join(f"{n}: loop.variables[{n}], " for n in assigned)
            earlier = "record.before" if self._earlier else self._constant({})
            self._line(f"before = {{{own}**{earlier}}}" if own else f"before = {earlier}")
        for position, (name, local) in enumerate(self._body.variables.items()):
            if name not in carried:
                self._line(f"{local} = loop.variables[{position}]")

    def _store_variables(self) -> None:
        if assigned := _assigned(self._stages):
            variables = enumerate(self._body.variables.items())
            values = (local if name in assigned else f"loop.variables[{n}]" for n, (name, local) in variables)
            self._line(f"loop.variables = [{', '.join(values)}]")

    def _finish(self, mark: int) -> None:
        """Ends a record that has passed its last stage, or has been filtered out."""
        body = self._body
        watches_clock = body.waits or self._has_bulk
        with self._block(f"if {body.errors}:"):
            self._line(f"block.fail(position, {body.errors})")
            if not watches_clock:
                self._yield_when_due()
        with self._block("else:"):
            self._store_variables()
            if mark == SUCCEEDED and body.options.keeps_results:
                self._line(f"results[position] = {body.value}")
            if body.is_tracked:
                arguments = f"{mark}, results[position], sets_variables={body.loop.sets_variables}"
                self._line(f"marks[position] = tracked.finish({arguments})")
            else:
                self._line(f"marks[position] = {mark}")
        if body.is_tracked:
            self._line("loop.end(block, position)")
        if watches_clock:
            self._yield_when_due()

    def _yield_when_due(self) -> None:
        with self._block(f"if {self._constant(time.monotonic)}() > loop.deadline:"):
            self._line("return")

    def _join_group(self, ahead: BoundStage, bulk: BulkStage, number: int) -> None:
        body = self._body
        fields = f"block, position, {body.value}, {_tuple(self._carried())}, before"
        self._line(f"record = {self._constant(WaitingRecord)}({fields})")
        if body.is_tracked:
            self._line("record.tracked = tracked")
        with self._for_accepted(ahead):
            self._note_reached(ahead)
            if (into := ahead.stage.spec.into) is not None:
                self._check_takes_key(into)
            if isinstance(ahead.operation, Call) and ahead.operation.per_record:
                self._line(f"record.argument = {self._program.value(ahead.operation.argument)}")
            if bulk.max_bytes:
                self._line(f"record.size = {self._constant(bulk.measure)}({body.value})")
            self._line("record.joins = True")
        self._line(f"record.errors = {body.errors}")
        if _assigned(self._stages):
            with self._block(f"if not {body.errors}:"):
                self._store_variables()
        with self._block(f"if loop.groups[{number}].add(record):"):
            self._line("return")
        self._yield_when_due()

    @contextmanager
    def _for_accepted(self, bound: BoundStage) -> Iterator[None]:
        errors = self._body.errors
        accept = bound.stage.spec.accept
        test = {"no_failures": self._may_have_failed and f"not {errors}", "only_failures": errors, "all": None}[accept]
        self._may_have_failed = True
        with self._block(f"if {test}:") if test else nullcontext(), self._isolated(bound):
            yield

    @contextmanager
    def _isolated(self, bound: BoundStage) -> Iterator[None]:
        """The stage's `when`, and the catch that makes an error this record's alone."""
        with self._block("try:"):
            self._ask(self._body.options.observer.stage_reached, bound)
            with self._when(bound):
                self._ask(self._body.options.observer.stage_beginning, bound)
                yield
        with self._block("except Exception as error:"):
            self._note(bound, "error")

    def _ask(self, hook: Callable[..., bool], bound: BoundStage) -> None:
        """Tells an observer of the record, which it may stop."""
        if bound.view:
            view = self._program.value(bound.view)
            with self._block(f"if not {self._constant(hook)}({self._constant(bound.stage)}, {view}):"):
                self._finish(FILTERED)
                self._line("continue")

    def _tell_end(self, bound: BoundStage) -> None:
        if bound.view:
            body = self._body
            facts = f"{body.index}, {body.value}, {bound.locals['output']}, {body.errors}"
            self._line(f"{self._constant(body.options.observer.stage_ended)}({self._constant(bound.stage)}, {facts})")

    @contextmanager
    def _when(self, bound: BoundStage) -> Iterator[None]:
        """The answer is noted, so that people are told which stages have really run for a record."""
        if bound.when is None:
            yield
            return
        note = None if self._body.depth else f"block.whens[{self._constant(bound.stage.id)}][position]"
        with self._block(f"if {self._program.test(bound.when)}:"):
            if note:
                self._line(f"{note} = 1")
            yield
        if note:
            with self._block("else:"):
                self._line(f"{note} = 2")

    def _note(self, bound: BoundStage, error: str) -> None:
        errors, stage_id = self._body.errors, self._constant(bound.stage.id)
        before = ", before" if self._earlier else ""
        self._line(f"{errors} = loop.note({errors}, {stage_id}, {error}, block, position{before})")

    def _stage(self, bound: BoundStage, *, sets_value: bool = True) -> None:
        body, program, operation = self._body, self._program, bound.operation
        if isinstance(operation, AddKeys):
            self._add_keys(bound, operation)
            return
        runtime = self._constant(body.runtime)
        output = bound.locals["output"]
        into, sets_value = bound.stage.spec.into, sets_value and bound.stage.sets_value
        targets = [body.value] if sets_value and into is None else []
        if into is not None:
            self._check_takes_key(into)
            self._line(f"{output} = None")
        if output in body.reads or into is not None:
            targets.append(output)
        assign = " = ".join(targets or ["result"])
        if bound.stage.calls_per_second and not isinstance(operation, Call):
            self._line(f"await {runtime}.pace({self._constant(bound.stage)})")
        if isinstance(operation, Call | Nested) or _may_be_slow(operation):
            self._note_reached(bound)
        match operation:
            case Compute(tree):
                self._line(f"{assign} = {self._evaluated(tree)}")
            case Gate(condition):
                with self._block(f"if not ({program.test(condition)}):"):
                    self._note_reached(bound)
                    self._finish(FILTERED)
                    self._line("continue")
                self._line(f"{assign} = {body.value}")
            case Assign(name, tree):
                self._line(f"{body.variables[name]} = {self._evaluated(tree)}")
            case Call():
                self._call(bound, operation, assign)
            case Nested():
                self._nested(bound, operation, sets_value=sets_value)
        if into is not None and not isinstance(operation, Nested):
            self._set_value(bound, output)

    def _add_keys(self, bound: BoundStage, operation: AddKeys) -> None:
        if _may_be_slow(operation):
            self._note_reached(bound)
        for attribute, tree in operation.tree.members.items():
            self._line(f"{self._body.value}.{attribute} = {self._evaluated(tree)}")

    def _check_takes_key(self, into: str) -> None:
        """This comes before the stage's call, which would otherwise have its effects and then lose its output."""
        value = self._body.value
        with self._block(f"if {self._constant(type)}({value}) is not {self._constant(dict)}:"):
            self._line(f"raise {self._constant(IntoError.of)}({self._constant(into)}, {value})")

    def _set_value(self, bound: BoundStage, output: str) -> None:
        value, into = self._body.value, bound.stage.spec.into
        self._line(
            f"{value} = {output}" if into is None else f"{value} = {{**{value}, {self._constant(into)}: {output}}}"
        )

    def _note_reached(self, bound: BoundStage) -> None:
        """By this, people are told which stage a record is stuck in, or has been filtered by."""
        stages = self._body.loop.loop_stages
        if not self._body.depth and bound.stage.has_effects:
            self._line("block.touched[position] = 1")
        if not self._body.depth and bound.stage in stages[:255]:
            self._line(f"reached[position] = {stages.index(bound.stage) + 1}")

    def _evaluated(self, tree: Tree) -> str:
        value, runtime = self._program.value(tree), self._body.runtime
        if not runtime.may_have_long_lists:
            return value
        self._line(f"result = {value}")
        lists = self._constant(runtime.lists)
        return f"{lists}.evaluated(result) if {lists}.has_long_lists else result"

    def _call(self, bound: BoundStage, call: Call, assign: str) -> None:
        body = self._body
        self._line(f"argument = {self._program.value(call.argument)}")
        if body.recalls_calls and bound.stage.traits.waits:
            name = f"{self._constant(bound.stage.id)}, {'[argument]' if body.follows_nested(bound) else None}"
            self._line(f"result = tracked.recall({name})")
            with self._block(f"if result is {self._constant(NOT_RECALLED)}:"):
                self._make_call(bound, call)
                self._leave_if_filtered(call)
                self._line(f"tracked.keep({name}, result)")
        else:
            self._make_call(bound, call)
            self._leave_if_filtered(call)
        if len(bound.locals) > 1:
            self._unpack_report(bound, can_run_again=False)
            self._line(f"{assign} = result.output")
        else:
            with self._block(f"if result is not {self._constant(UNCHANGED)}:"):
                self._line(f"{assign} = result")

    def _leave_if_filtered(self, call: Call) -> None:
        if call.filters:
            with self._block(f"if result is {self._constant(FILTERED_OUT)}:"):
                self._finish(FILTERED)
                self._line("continue")

    def _make_call(self, bound: BoundStage, call: Call) -> None:
        """A call that needs nothing around it is written out, which saves most of its cost."""
        runtime = self._body.runtime
        caller = runtime.caller(bound.stage, call)
        in_full = f"result = await {self._constant(caller)}(argument, {self._body.value}, loop)"
        if not (caller.adds_nothing and isinstance(runtime.executor, ThreadExecutor)):
            self._line(in_full)
            return
        with self._block(f"if {self._constant(caller.breaker)}.is_healthy:") if caller.breaker else nullcontext():
            with self._block("try:"):
                self._line(f"result = {self._constant(call.function)}(argument)")
            with self._block("except Exception as error:"):
                self._line(f"result = await {self._constant(caller)}.attempts(argument, loop, error)")
        if caller.breaker:
            with self._block("else:"):
                self._line(in_full)

    def _nested(self, bound: BoundStage, operation: Nested, *, sets_value: bool) -> None:
        runner = self._constant(self._nested_runner(operation.body))
        config = self._program.value(operation.config)
        self._line(f"result, failure = await {runner}({config}, {_tuple(operation.body.outer)}, loop, tracked)")
        self._unpack_report(bound, can_run_again=True)
        with self._block("if failure:"):
            self._note(bound, "failure")
        with self._block("else:"):
            if sets_value:
                self._set_value(bound, "result.output")
        for follower in bound.on_complete:
            with self._isolated(follower):
                self._stage(follower, sets_value=False)
            self._tell_end(follower)

    def _unpack_report(self, bound: BoundStage, *, can_run_again: bool) -> None:
        for member, name in bound.locals.items():
            self._line(f"{name} = result.{member}")
        if "failures" in bound.locals:
            with self._block("if result.failures:"):
                stage_id = self._constant(bound.stage.id)
                self._line(f"tracked.add_failures({stage_id}, result, can_run_again={can_run_again})")
