"""Which stage is in which loop, and in what order the others run."""

import heapq
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline.nodes import StageNode
from airflow_batch.pipeline.problems import Finding, Problems
from airflow_batch.schemas import Location

MAX_LOOP_NESTING = 8
_LISTS = ("loop_stages", "on_complete")


class Structure:
    def __init__(self, nodes: list[StageNode], problems: Problems) -> None:
        self.nodes, self.problems = nodes, problems
        self.by_id: dict[str, StageNode] = {}
        self._all_named = not any("id" in node.invalid for node in nodes)
        for node in nodes:
            if (first := self.by_id.setdefault(node.id, node)) is not node:
                problems.add(node.at("id"), f"The id {node.id!r} is taken by stages[{first.index}].", "Rename one.")
                self._all_named = False
        certainties = [self._adopt_members(node) for node in nodes]
        if not all(certainties):
            for node in nodes:
                node.loop_unknown = node.owner is None
        self._check_nesting()

    def find(self, stage_id: str, at: Location) -> StageNode | None:
        if stage_id not in self.by_id and (finding := self.unknown(stage_id)):
            self.problems.add(at, *finding)
        return self.by_id.get(stage_id)

    def unknown(self, stage_id: str) -> Finding:
        """Nothing is held against an id while some stage lacks one of its own."""
        return (f"Unknown stage {stage_id!r}.", did_you_mean(stage_id, self.by_id)) if self._all_named else None

    def _adopt_members(self, loop: StageNode) -> bool:
        """Whether it is certain which stages this one holds."""
        if not loop.is_loop:
            return not (("config" in loop.invalid and loop.model is None) or "loop_stages" in loop.spec.config)
        certain = bool(loop.setting("loop_stages")) and not loop.invalid_config.intersection(_LISTS)
        for key in _LISTS:
            for position, stage_id in enumerate(loop.setting(key) or ()):
                at = loop.at("config", key, position)
                if (member := self.find(stage_id, at)) is None:
                    certain = False
                elif member.owner is not None:
                    message = f"The stage {stage_id!r} already belongs to the loop {member.owner.id!r}."
                    self.problems.add(at, message, "A stage can be listed once: copy it under another id.")
                elif member in _owners(loop):
                    self.problems.add(at, f"The loop {stage_id!r} would contain itself.")
                    certain = False
                else:
                    member.owner = loop
                    getattr(loop, key).append(member)
        return certain

    def _check_nesting(self) -> None:
        for node in self.nodes:
            if node.is_loop and len(_owners(node)) > MAX_LOOP_NESTING:
                raise self.problems.fatal(node.at(), f"Loops are nested more than {MAX_LOOP_NESTING} deep.")

    def adopt_alerts(self, stage_ids: list[str]) -> None:
        """Has the stages of `on_failed_records` follow all others, and each of them those before it in that list."""
        alerts: list[StageNode] = []
        for position, stage_id in enumerate(stage_ids):
            if (node := self.find(stage_id, at := ("on_failed_records", position))) is None:
                continue
            if node.owner or node.is_alert:
                where = f"the loop {node.owner.id!r}" if node.owner else "this list"
                message = f"The stage {stage_id!r} already belongs to {where}."
                self.problems.add(at, message, "A stage can be listed once: copy it under another id.")
            else:
                node.is_alert = True
                alerts.append(node)
        others = {node.id for node in self.nodes if node.loop is None and not node.is_within_alert}
        if alerts and not others:
            raise self.problems.fatal(("on_failed_records",), "All stages are listed here, so no record could fail.")
        for position, node in enumerate(alerts):
            node.needs |= others | {earlier.id for earlier in alerts[:position]}

    def require(self, stage: StageNode | None, other: StageNode) -> Finding:
        """Orders `other` before `stage` (None: the end of the run), or says why it cannot be and what to do."""
        outwards = stage.outwards() if stage else []
        if other is stage:
            return f"The stage {other.id!r} cannot depend on itself.", ""
        if other in outwards:
            return f"The loop {other.id!r} has not ended while its stages run.", "Read it from a stage in on_complete."
        if outwards and outwards[-1].loop_unknown:
            return None
        if (loop := other.loop) is None:
            if stage and other.is_within_alert and not stage.is_within_alert:
                return f"The stage {other.id!r} runs after all others, as on_failed_records lists it.", ""
            if outwards and not other.loop_unknown:
                outwards[-1].needs.add(other.id)
            return None
        peer = next((each for each in outwards if each.loop is loop), None)
        if peer is None:
            message = (
                f"The stage {other.id!r} runs for each record of {loop.id!r}, and cannot be used outside that loop."
            )
            return message, f"Use the loop: its results are stages.{loop.id}.output."
        if (body := loop.body()).index(other) > body.index(peer):
            return f"The stage {other.id!r} runs after {peer.id!r}.", f"Change the order of the stages in {loop.id!r}."
        return None

    def follow_depends_on(self, stage: StageNode) -> None:
        for position, stage_id in enumerate(stage.spec.depends_on):
            other = self.find(stage_id, at := stage.at("depends_on", position))
            if other and other not in stage.outwards()[1:] and (finding := self.require(stage, other)):
                self.problems.add(at, *finding)

    def ordered(self) -> list[StageNode]:
        """The stages outside loops, each after all that it needs and otherwise as in the file."""
        stages = [node for node in self.by_id.values() if node.loop is None]
        for loop in stages:
            for earlier, later in pairwise([loop, *loop.on_complete]):
                later.needs |= {loop.id, earlier.id}
        sorter, ready, order = self._sorter(stages), list[int](), []
        while sorter.is_active():
            for stage_id in sorter.get_ready():
                heapq.heappush(ready, self.by_id[stage_id].index)
            order.append(self.nodes[heapq.heappop(ready)])
            sorter.done(order[-1].id)
        return order

    def _sorter(self, stages: list[StageNode]) -> TopologicalSorter[str]:
        needs = {stage.id: sorted(stage.needs) for stage in stages}
        while True:
            sorter = TopologicalSorter(needs)
            try:
                sorter.prepare()
            except CycleError as error:
                cycle = error.args[1][::-1]
                message = f"These stages wait for each other: {' needs '.join(cycle)}."
                self.problems.add(self.by_id[cycle[0]].at(), message, "Remove one reference or depends_on.")
                needs |= {stage_id: [] for stage_id in cycle}
            else:
                return sorter


def _owners(node: StageNode) -> list[StageNode]:
    chain = [node]
    while (owner := chain[-1].owner) is not None:
        chain.append(owner)
    return chain
