"""What an expression may read, given where it stands."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any

from airflow_batch.components.base import Component
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions import ExpressionError, Tree, has_template, literal, parse_template, references
from airflow_batch.expressions.parsing import Join
from airflow_batch.pipeline.lint import sought_in_data
from airflow_batch.pipeline.nodes import StageNode
from airflow_batch.pipeline.problems import Finding
from airflow_batch.pipeline.structure import Structure
from airflow_batch.pipeline.unbraced import unbraced
from airflow_batch.schemas import Location
from airflow_batch.stats import STATS

RUN = (
    *("id", "started_at", "logical_date", "data_interval_start", "data_interval_end"),
    *("watermark", "output_dir", "events", "previous", "failed"),
)
PREVIOUS_RUN = ("id", "started_at", "stats")
FAILED = ("count", "stages", "url")
ATTEMPT = ("number", "error")
RECORD = ("value", "errors", "key")
_EXTENSIONS = ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")
"""input.csv is a file, even if there is an input named csv."""


@dataclass(frozen=True)
class ReferenceChecker:
    structure: Structure
    inputs: Collection[str] | None
    """None if any key may be given."""
    has_watermark: bool
    stage: StageNode | None = None
    """None at the end of the run."""
    group: bool = False
    """The expression is evaluated once for a bulk group."""
    labels: bool = False
    """The expression is a loop's `label`."""
    in_call: bool = False
    """The expression is evaluated for each attempt at the stage's call."""
    further_roots: tuple[str, ...] = ()
    variables: dict[str, bool] = field(default_factory=dict)
    """The Airflow Variables that have been read so far, and whether each must exist. Copies of a checker share it."""

    def parse(self, parser: Callable[[Any], Tree], written: Any, at: Location) -> Tree:
        """The tree of `written`, with its references checked. After a syntax error, a stand-in."""
        try:
            tree = parser(written)
            paths = list(references(tree))
            findings = [found for path in paths if (found := self._finding(path))]
            for name in (path[1] for path in paths if path[:1] == ("var",) and path[1:]):
                is_required = any(path[:2] == ("var", name) for path in references(_without_not_null(tree)))
                self.variables[name] = is_required or self.variables.get(name, False)
            findings += sought_in_data(tree, self.stage, self._is_surely_ours, is_condition=bool(self.further_roots))
        except ExpressionError as error:
            tree, findings = literal(None), [(str(error), "")]
        if findings and isinstance(written, dict | list):
            known = len(self.structure.problems.found)
            for location, text in _templates(written, at):  # Again, piece by piece, to give each problem its place.
                self.parse(parse_template, text, location)
            if len(self.structure.problems.found) > known:
                return tree
        for finding in findings:
            self.structure.problems.add(at, *finding)
        return tree

    def template(self, written: Any, at: Location, join: Join | None = None) -> Tree:
        for text, path in unbraced(written):
            if self._is_surely_ours(path):
                suggestion = f'For its value, write "{{{{ {text} }}}}"; for the text, "{{{{ \'{text}\' }}}}".'
                self.structure.problems.add(at, f"Without double braces, {text} is only text.", suggestion)
        return self.parse(partial(parse_template, join=join), written, at)

    def _is_surely_ours(self, path: tuple[str, ...]) -> bool:
        """Whether the path names something of this very pipeline, which text or data would hardly do by chance."""
        match path:
            case ("stages", stage_id, report, *_):
                return stage_id in self.structure.by_id and report in ForEach.reports
            case ("input", name, *_):
                return name in (self.inputs or ()) and name not in _EXTENSIONS
            case ("var", name):
                return name not in _EXTENSIONS
            case ("run", name, *_):
                return name in RUN and name != "id"
            case ("record", "value", *_):
                return bool(self._loops())
            case ("context", name, *_):
                return any(name in context_names(loop) for loop in self._loops() if not loop.invalid_config)
        return False

    def _finding(self, path: tuple[str, ...]) -> Finding:
        match path:
            case () | ("stages",):
                what = "`stages` must be followed by an id" if path else "The expression must start at a root"
                return f"{what}, so that it is known which stages run first.", "Write stages.ID.output or input.NAME."
            case (root, *_) if root in self.further_roots:
                return None
            case ("var",):
                return "`var` must be followed by a name, so that it is known which to read.", "Write var.NAME."
            case ("var", name, _, *_):
                return f"var.{name} is text, and has no fields.", f"If it holds JSON, write from_json(var.{name})."
            case ("var", _):
                return None
            case ("input", *rest):
                return None if self.inputs is None else _member("input", rest, self.inputs)
            case ("run", "watermark", *_) if not self.has_watermark:
                return "The pipeline has no watermark.", 'Add "watermark": {"initial": ..., "next": ...}.'
            case ("run", "previous", "stats", stage_id, *_):
                # The stages of an included file have ids that start with that of their include.
                known = self.structure.by_id
                is_known = stage_id in known or stage_id.partition("__")[0] in known
                return None if is_known else self.structure.unknown(stage_id)
            case ("run", "previous", *rest):
                return _member("run.previous", rest, PREVIOUS_RUN)
            case ("run", "failed", *_) if self.stage and not self.stage.is_within_alert:
                return (
                    "run.failed is known only once all other stages have ended.",
                    "List this one in on_failed_records.",
                )
            case ("run", "failed", *rest):
                return _member("run.failed", rest, FAILED)
            case ("attempt", *rest):
                return self._attempt(rest)
            case ("run", *rest):
                return _member("run", rest, RUN)
            case ("stages", stage_id, *rest):
                return self._stage(stage_id, rest)
            case ("context" | "record" | "records" as root, *rest):
                return self._loop_root(root, rest)
        return f"Unknown root {path[0]!r}.", self._suggest_root(path[0])

    def _loops(self) -> list[StageNode]:
        return self.stage.outwards()[0 if self.labels else 1 :] if self.stage else []

    def _stage(self, stage_id: str, rest: list[str]) -> Finding:
        if (other := self.structure.by_id.get(stage_id)) is None:
            return self.structure.unknown(stage_id)
        if finding := self.structure.require(self.stage, other):
            return finding
        if self.group and self.stage and other.loop is self.stage.loop:
            return _not_in_group(f"stages.{stage_id}")
        if other.model is None:
            return None
        if finding := _member(f"stages.{stage_id}", rest, other.model.reports):
            return finding
        if other.is_loop and rest[:1] == ["stats"]:
            return _member(f"stages.{stage_id}.stats", rest[1:], stats_of(other))
        if other.is_loop and rest[:1] == ["variables"] and "variables" not in other.invalid_config:
            return _member(f"stages.{stage_id}.variables", rest[1:], other.setting("variables"))
        return None

    def _attempt(self, rest: list[str]) -> Finding:
        stage = self.stage
        if stage is None or not self.in_call:
            return "`attempt` exists only in a stage's config, `expect` and `budget`.", ""
        if stage.spec.retry is None and "retry" not in stage.invalid:
            return "`attempt` exists only in a stage with `retry`.", 'Add "retry": {"attempts": 3}.'
        if stage.model and stage.model.runner != Component.runner and not stage.placement.in_loop:
            return f"A {stage.kind} stage fills in its config once, so it has no `attempt`.", ""
        return _member("attempt", rest, ATTEMPT)

    def _loop_root(self, root: str, rest: list[str]) -> Finding:
        if self.stage and (self.stage.loop_unknown or "bulk" in self.stage.invalid):
            return None
        if root == "records":
            if self.group:
                return None
            if self.stage and self.stage.spec.bulk:
                per_record = "This is evaluated for each record, so it has no `records`.", "Use record.value."
                return per_record if self.stage.loop else None  # Outside a loop, `bulk` itself is the mistake.
            return "`records` exists only in a stage with `bulk`.", "Did you mean 'record'?" if self._loops() else ""
        if not (loops := self._loops()) or (root == "record" and self.stage and not self.stage.loop):
            return f"`{root}` exists only in a loop's stages.", "List this stage in the loop_stages of a foreach."
        if root == "record":
            return _not_in_group(root) if self.group else _member(root, rest, _record_members(loops[0]))
        if self.group and (not rest or rest[0] in context_names(loops[0])):
            return _not_in_group(".".join([root, *rest[:1]]))
        if loops[-1].loop_unknown or any(
            loop.invalid_config & {"item_variable", "index_variable", "variables"} for loop in loops
        ):
            return None
        return _member(root, rest, [name for loop in loops for name in context_names(loop)])

    def _suggest_root(self, word: str) -> str:
        homes = {
            "context": [name for loop in self._loops() for name in context_names(loop)],
            "input": self.inputs or (),
            "stages": self.structure.by_id,
        }
        for root, names in homes.items():
            if word in names:
                return f"Did you mean {root}.{word}{'.output' * (root == 'stages')}?"
        of_loops = ["context", "records" if self.group else "record"] if self._loops() else []
        of_retries = ["attempt"] if self.in_call and self.stage and self.stage.spec.retry else []
        roots = ["input", "stages", "run", "var", *of_loops, *of_retries, *self.further_roots]
        if self.further_roots and not get_close_matches(word.lower(), roots, cutoff=0.75):
            return f"Did you mean {self.further_roots[0]}.{word}? Text goes in single quotes: '{word}'."
        return did_you_mean(word, roots)


def _record_members(loop: StageNode) -> tuple[str, ...]:
    return (*RECORD, "change") if loop.setting("remember") or "remember" in loop.invalid_config else RECORD


def stats_of(loop: StageNode) -> list[str]:
    """The members of a loop's `stats`."""
    return [*STATS, *["skipped"] * bool(loop.setting("remember")), *["spent"] * _may_have_budget(loop)]


def _may_have_budget(stage: StageNode) -> bool:
    return stage.spec.budget is not None or stage.kind == "include" or any(map(_may_have_budget, stage.body()))


def context_names(loop: StageNode) -> list[str]:
    return [loop.setting("item_variable"), loop.setting("index_variable"), *loop.setting("variables")]


def _without_not_null(tree: Tree) -> Tree:
    is_not_null = tree.kind == "call" and tree.value == "not_null"
    return literal(None) if is_not_null else tree.over(map(_without_not_null, tree.children))


def _member(parent: str, rest: list[str], known: Collection[str]) -> Finding:
    if not rest or rest[0] in known:
        return None
    return f"{parent}.{rest[0]} does not exist.", did_you_mean(rest[0], known)


def _not_in_group(what: str) -> Finding:
    return f"A bulk stage runs once for a group, so it has no {what}.", "Use `records`, the values of the group."


def _templates(value: Any, at: Location) -> Iterator[tuple[Location, str]]:
    if isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _templates(member, (*at, step))
    elif has_template(value):
        yield at, value
