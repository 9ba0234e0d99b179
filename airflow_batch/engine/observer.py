"""The two ways in which whoever drives a run takes part in it: by observing it, and by standing in for its stages.

Both classes do nothing by themselves. The progress bar and Airflow's metrics are observers. `try` and `test` are both,
so they run the very pipeline that a real run does.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from airflow_batch.components.base import Operation, StageContext
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.expressions import Tree, literal
from airflow_batch.pipeline import Stage
from airflow_batch.stats import Counts

RecordView = dict[str, Any]
"""A record as a loop's stage sees it: its `index`, `record` and `context`, and the `stages` of its loops so far."""


class Observer:
    """Hears what happens to a run's stages and records, in the process in which it happens."""

    follows_records = False
    """Whether it hears of each record at each stage of a loop. Otherwise the generated loop does not even ask."""

    def stage_starting(self, stage: Stage) -> None:
        """The local runner is about to run a stage outside loops."""

    def while_ranges_run(self, stage: Stage) -> AbstractContextManager[object]:
        """Entered by the local runner around a loop's or a reader's ranges."""
        return nullcontext()

    def records_ended(self, stage: Stage, counts: Counts) -> None:
        """A try at a range has ended, and has itself run these records."""

    def stage_reached(self, stage: Stage, record: RecordView | None) -> bool:
        """The stage's `when` is next. False filters the record out or, outside loops, skips the stage."""
        return True

    def stage_beginning(self, stage: Stage, record: RecordView | None) -> bool:
        """The stage's `when` holds. False has the same meaning as above."""
        return True

    def stage_ended(self, stage: Stage, index: int, value: Any, output: Any, errors: Sequence[dict[str, str]]) -> None:
        """A record has passed a loop's stage without being filtered out, with this `record.value` and these errors."""


@dataclass(frozen=True)
class StandIn:
    """What is used in the place of a part of one stage."""

    bind: Callable[[StageContext], Operation] | None = None
    """Takes the place of the component's `bind`. Outside loops, the stage is then a single call."""
    fields: Mapping[str, Tree] = field(default_factory=dict)
    """Take the place of these fields of its config."""
    reads: Sequence[Tree] = ()
    """What `bind` evaluates beyond the stage's own config."""
    bulk_results: Tree | None = None
    """Takes the place of both `bulk.results` and `bulk.error`."""
    is_skipped: bool = False
    is_paced: bool = True
    """Whether it keeps to its `rate_limit`, and pauses between attempts."""
    is_checked: bool = True
    """Whether its output is one that the stage's `expect` and `budget` can judge."""


_AS_WRITTEN = StandIn()


class StandIns:
    """Says for each stage what stands in for it."""

    def of(self, stage: Stage) -> StandIn:
        return _AS_WRITTEN

    def config(self, loop: Stage, config: ForEach) -> ForEach:
        """The settings that a loop runs with."""
        return config

    def items(self, loop: Stage, items: Any, config: ForEach) -> Any:
        """The items that a loop is given. `config` is as the file has it."""
        return items

    def when(self, stage: Stage) -> Tree | None:
        return literal(False) if self.of(stage).is_skipped else stage.when

    def trees(self, stage: Stage) -> list[Tree]:
        """What stands in for this stage, and for those that run inside it, evaluates."""
        return [tree for each in stage.family() for tree in self.of(each).reads]


UNOBSERVED, NO_STAND_INS = Observer(), StandIns()
