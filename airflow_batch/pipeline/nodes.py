"""A stage while it is being checked: as much of it as could be understood."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from airflow_batch.components.base import Component, Placement
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.components.registry import canonical_name, component_names, find_component
from airflow_batch.expressions import Tree
from airflow_batch.pipeline.problems import Problems
from airflow_batch.pipeline.shapes import fields_of, salvage
from airflow_batch.pipeline.spec import StageSpec
from airflow_batch.schemas import Location
from airflow_batch.values import kind_of

MAX_STAGES = 1000


@dataclass(eq=False)
class StageNode:
    index: int
    spec: StageSpec
    model: type[Component] | None
    """None if the component is unknown."""
    invalid: set[str]
    """The stage's keys that have been reported. What follows from them is not checked, lest one mistake become many."""
    invalid_config: set[str] = field(default_factory=set)
    owner: "StageNode | None" = None
    """The loop that lists it."""
    loop_stages: list["StageNode"] = field(default_factory=list)
    on_complete: list["StageNode"] = field(default_factory=list)
    is_alert: bool = False
    """It is listed in `on_failed_records`."""
    loop_unknown: bool = False
    """It may be meant for a loop whose list of stages is wrong."""
    trees: dict[str, Tree] = field(default_factory=dict)
    arguments: dict[str, Tree] = field(default_factory=dict)
    needs: set[str] = field(default_factory=set)

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def kind(self) -> str:
        return canonical_name(self.spec.component)

    @property
    def is_loop(self) -> bool:
        return self.model is ForEach

    @property
    def completes(self) -> "StageNode | None":
        return self.owner if self.owner and self in self.owner.on_complete else None

    @property
    def loop(self) -> "StageNode | None":
        """The loop for each of whose records it runs."""
        return self.completes.loop if self.completes else self.owner

    @property
    def is_within_alert(self) -> bool:
        return self.is_alert or (self.owner is not None and self.owner.is_within_alert)

    @property
    def placement(self) -> Placement:
        in_loop = self.loop is not None
        return Placement(in_loop, bulk=in_loop and self.spec.bulk is not None)

    @property
    def sees_group(self) -> bool:
        """Its config is evaluated once for a group of records."""
        return self.placement.bulk and not (self.model and self.model.bulk_per_record)

    def at(self, *steps: str | int) -> Location:
        return ("stages", self.index, *steps)

    def outwards(self) -> list["StageNode"]:
        """This stage, and then the loops around it."""
        return [self, *self.loop.outwards()] if self.loop else [self]

    def sequence(self) -> Iterator["StageNode"]:
        """This stage and those that run right after it because they complete it."""
        yield self
        for stage in self.on_complete:
            yield from stage.sequence()

    def body(self) -> list["StageNode"]:
        """All the stages that a record of this loop goes through, in order."""
        return [stage for member in self.loop_stages for stage in member.sequence()]

    def setting(self, key: str) -> Any:
        """A loop's config value as written, or its default if it is absent or wrong."""
        return ForEach.written({} if key in self.invalid_config else self.spec.config, key)


def read_stages(written: list[Any], problems: Problems) -> list[StageNode]:
    if len(written) > MAX_STAGES:
        raise problems.fatal(("stages",), f"A pipeline may have {MAX_STAGES:,} stages, and this has {len(written):,}.")
    return [_node(index, stage, problems) for index, stage in enumerate(written)]


def _node(index: int, written: Any, problems: Problems) -> StageNode:
    at, stand_ins = ("stages", index), {"id": f"unnamed-{index}", "component": ""}
    if not isinstance(written, dict):
        problems.add(at, f"A stage must be an object, but this is of type {kind_of(written)}.")
        return StageNode(index, StageSpec.model_validate(stand_ins), None, set(fields_of(StageSpec)))
    spec, invalid = salvage(StageSpec, written, stand_ins, at, problems)
    if "component" in invalid:
        return StageNode(index, spec, None, invalid)
    return StageNode(index, spec, _model(spec.component, (*at, "component"), problems), invalid)


def _model(name: str, at: Location, problems: Problems) -> type[Component] | None:
    try:
        model = find_component(name)
    except Exception as error:  # Another package's code.
        problems.add(at, f"The component {name!r} cannot be loaded: {type(error).__name__}: {error}.")
        return None
    if model is None:
        problems.unknown(at, "component", name, component_names())
    return model
