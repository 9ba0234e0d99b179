"""A valid pipeline, with its templates parsed and its stages linked: what the engine and the DAG factory work from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from airflow_batch.components.base import Component, Placement, Traits
from airflow_batch.expressions import Tree, references
from airflow_batch.pipeline.spec import PipelineSpec, StageSpec
from airflow_batch.retries import RetryPolicy
from airflow_batch.values import encode


@dataclass(frozen=True, eq=False)
class Stage:
    spec: StageSpec
    component: type[Component]
    placement: Placement
    trees: Mapping[str, Tree]
    """Each given config field, and each that `DefaultsToCurrent`, parsed as its mark says."""
    argument: Tree
    """Evaluates to the whole config, with expressions as formulas. A foreach's leaves out its `label`."""
    when: Tree | None = None
    calls_per_second: float | None = None
    bulk_results: Tree | None = None
    bulk_error: Tree | None = None
    guards: Tree | None = None
    """Its `expect` and the `cost` of its `budget`: see `guards.parse_guards`."""
    loop_stages: tuple["Stage", ...] = ()
    on_complete: tuple["Stage", ...] = ()
    completes: str | None = None
    """The loop in whose `on_complete` this stage is."""
    is_alert: bool = False
    """Whether it is listed in `on_failed_records`. It then needs all the other stages, and none to have succeeded."""
    needs: frozenset[str] = frozenset()
    """Of a stage outside any loop: the others that must end first, for its own sake or that of its loop stages.

    An `on_complete` stage needs its loop and the stage before it.
    """
    sets_value: bool = True
    """Whether its output becomes `record.value` in a loop. The stages of an included file leave that alone."""
    folder: Path | None = None
    """Where its relative paths start, if it comes from an included file."""
    included_by: tuple[str, ...] = ()
    """The includes from whose files it comes, outermost first."""
    included: "Pipeline | None" = None
    """The file that an `include` names, until the stages of that file have taken its place."""

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def reports(self) -> tuple[str, ...]:
        """What `stages.ID` holds."""
        return self.component.reports

    @property
    def retry(self) -> RetryPolicy | None:
        return self.spec.retry.policy() if self.spec.retry else None

    @property
    def sets_variables(self) -> bool:
        members = (each for stage in self.loop_stages for each in (stage, *stage.on_complete))
        return any(each.component.variable_field for each in members)

    @property
    def remembers(self) -> bool:
        return bool(self.loop_stages and self.written("remember"))

    def written(self, name: str) -> Any:
        """A config field as the file has it, which is its value if it cannot be a template."""
        return self.component.written(self.spec.config, name)

    @cached_property
    def traits(self) -> Traits:
        """The traits of the stage's own calls."""
        derived = self.component.traits(self.spec.config)
        return derived if self.spec.effects is None else replace(derived, effects=self.spec.effects)

    @cached_property
    def has_effects(self) -> bool:
        """Whether this stage, or one that runs inside its tasks, changes anything outside the run."""
        return any(stage.traits.effects for stage in self.family())

    @cached_property
    def waits(self) -> bool:
        """Whether this stage, or one that runs inside its tasks, waits for another system or the user's code."""
        return any(stage.traits.waits or stage.traits.effects for stage in self.family())

    def with_spec(self, **keys: Any) -> "Stage":
        return replace(self, spec=self.spec.model_copy(update=keys))

    def with_trees(self, change: Callable[[Tree], Tree]) -> "Stage":
        """The stage with `change` made to each of its own trees."""
        single = {each.name: tree for each in fields(self) if isinstance(tree := getattr(self, each.name), Tree)}
        changed: dict[str, Any] = {name: change(tree) for name, tree in single.items()}
        return replace(self, trees={name: change(tree) for name, tree in self.trees.items()}, **changed)

    @property
    def leaves_value(self) -> bool:
        """Whether `record.value` is surely the same after this stage of a loop as before it."""
        if self.spec.into is not None or self.spec.bulk:
            return self.spec.into is None and self.bulk_results is None
        return not self.sets_value or self.component.leaves_value(self.spec.config)

    @property
    def runs_user_code(self) -> bool:
        return any(stage.traits.runs_user_code for stage in self.family())

    def family(self) -> Iterator["Stage"]:
        """This stage and all that run inside its tasks."""
        yield self
        for member in self.loop_stages + (self.on_complete if self.placement.in_loop else ()):
            yield from member.family()


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str
    """Fit to be a DAG id."""
    path: Path
    text: str
    spec: PipelineSpec
    stages: Mapping[str, Stage]
    """The stages that are in no loop, each after all that it needs."""
    result: Tree
    watermark_next: Tree | None = None
    watermark_scope: Tree | None = None
    extras: tuple[Tree, ...] = field(default=(), kw_only=True)
    """The `extra` of each asset in `publish`."""
    variables: Mapping[str, bool] = field(default_factory=dict, kw_only=True)
    """The Airflow Variables that it reads, and whether each must exist."""
    included_texts: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The text of each file that it includes, at any depth, by its path from this file's folder."""

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    @property
    def digest(self) -> str:
        """Changes with the file, and with any that it includes."""
        included = encode(self.included_texts) if self.included_texts else b""
        return sha256(self.text.encode() + included).hexdigest()[:16]

    def sources(self) -> dict[str, str]:
        """Each file's text by its path, this file first: all that `rebuild_pipeline` needs."""
        return {self.path.name: self.text, **self.included_texts}

    @property
    def remembers(self) -> bool:
        return any(stage.remembers for stage in self.stages.values())

    def reads(self, *path: str) -> bool:
        """Whether any of its expressions names this path, such as `run.events`, or a part of it."""
        stages = [member for stage in self.stages.values() for member in stage.family()]
        singles = (getattr(stage, each.name) for stage in stages for each in fields(stage))
        configs = (tree for stage in stages for tree in stage.trees.values())
        trees = [*singles, *configs, self.result, self.watermark_next, self.watermark_scope, *self.extras]
        return any(read[: len(path)] == path for tree in trees if isinstance(tree, Tree) for read in references(tree))

    @cached_property
    def before_alerts(self) -> list[str]:
        """The stages whose failed records count. That is all but those of `on_failed_records`, and what they bring."""
        alerts = self.downstream({stage.id for stage in self.stages.values() if stage.is_alert})
        return [stage_id for stage_id in self.stages if stage_id not in alerts]

    def must_succeed_for(self, stage: Stage) -> frozenset[str]:
        """An `on_complete` stage runs whatever became of its loop, and of the stages before it in that list."""
        if (loop := stage.completes) is None:
            return frozenset() if stage.is_alert else stage.needs
        return frozenset(need for need in stage.needs if loop not in (need, self.stages[need].completes))

    def upstream(self, stage: Stage) -> list[Stage]:
        """All the stages that this one depends on, in the order in which they run."""
        found = set(stage.needs)
        for other in reversed(list(self.stages.values())):
            if other.id in found:
                found |= other.needs
        return [other for other in self.stages.values() if other.id in found]

    def downstream(self, stage_ids: set[str]) -> set[str]:
        """These stages and all that depend on them."""
        found = set(stage_ids)
        for stage in self.stages.values():
            if stage.needs & found:
                found.add(stage.id)
        return found
