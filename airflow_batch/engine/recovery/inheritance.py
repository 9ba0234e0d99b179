"""Gives a loop's new plan what it inherits from the run's earlier plans, and from other runs."""

import logging
from contextlib import ExitStack

from airflow_batch.components.builtin.foreach import ForEach, Remember
from airflow_batch.engine.recovery.claims import claim
from airflow_batch.engine.recovery.history import check_results_were_kept, latest_variables
from airflow_batch.engine.recovery.ledger import Ledger, read_head, sequence_of
from airflow_batch.engine.recovery.matching import Earlier, Matcher
from airflow_batch.engine.recovery.sharing import (
    check_can_take_over,
    memory_folder,
    open_memory,
    open_takeover,
    takeover_folder,
)
from airflow_batch.engine.recovery.tables import open_tables
from airflow_batch.engine.run import Run, body_trees
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import plural
from airflow_batch.expressions import references
from airflow_batch.pipeline import Stage

log = logging.getLogger(__name__)


def inherit(run: Run, stage: Stage, config: ForEach, plan: LoopPlan, earlier: list[Earlier]) -> None:
    """`earlier` has the latest plan first."""
    if kept := next((each.plan for each in earlier if each.keeps_successes), None):
        commits = StageCommits.read(run.store, kept)
        if config.collect_results:
            check_results_were_kept(commits.ranges)
        plan.variables = latest_variables(kept, commits.ranges)[1] or None
        plan.inner_failures = commits.inner_failures + kept.inner_failures
        log.info(
            "Loop %r knows the records that have succeeded by their %s.", stage.id, "key" if plan.key else "content"
        )
    if config.memory:
        _from_memory(run, stage, config, config.memory, plan, earlier)
    else:
        _from_earlier_work(run, stage, config, plan, earlier if kept or _uses_record_key(stage) else [])
    if plan.dropped:
        message = "Loop %r drops %s %s that had failed or not been run, and that its items no longer hold."
        log.warning(message, stage.id, f"{plan.dropped:,}", plural("record", plan.dropped))


def uses_memory(plan: LoopPlan) -> bool:
    return bool(plan.ledger and plan.ledger.startswith("memory/"))


def has_been_overtaken(run: Run, plan: LoopPlan) -> bool:
    """Whether another run has used the loop's ledger since the plan was made, and may have done its records."""
    if plan.ledger is None:
        return False
    head = read_head(run.store, plan.ledger)
    return head.last_plan != plan.folder if head else uses_memory(plan)


def _from_earlier_work(run: Run, stage: Stage, config: ForEach, plan: LoopPlan, earlier: list[Earlier]) -> None:
    key, plan.ledger = config.formula("key"), takeover_folder(run, stage)
    if plan.ledger and plan.has_effects and plan.count and not earlier:
        check_can_take_over(run, plan.ledger)
    with ExitStack() as stack:
        ledger = stack.enter_context(open_takeover(run, plan.ledger)) if plan.ledger else None
        others = None
        if ledger and not run.manifest.was_restarted:
            ledger.absorb()
            others = ledger if ledger.head.layers else None
        if key or earlier or others:
            tables = ledger.tables if ledger else stack.enter_context(open_tables(run.store))
            matcher = Matcher(tables, plan, key, collects_results=config.collect_results)
            if others:
                log.info("The watermark was held back, so loop %r takes over what earlier runs have done.", stage.id)
                _take_over(others, sequence_of(run), matcher, plan, earlier)
            else:
                matcher.match_redrive(earlier, None, guards_effects=plan.has_effects)
        if ledger:
            ledger.register(run, plan)


def _take_over(ledger: Ledger, sequence: int, matcher: Matcher, plan: LoopPlan, earlier: list[Earlier]) -> None:
    head, rows = ledger.head, ledger.to_take_over(sequence)
    plan.variables = head.variables or plan.variables
    has_new_items = matcher.match_redrive(earlier, rows, guards_effects=plan.has_effects)
    plan.has_new_items = has_new_items or sequence in head.with_new_items
    plan.is_subset = not (plan.has_new_items or matcher.holds_all_successes(rows))


def _from_memory(
    run: Run, stage: Stage, config: ForEach, remember: Remember, plan: LoopPlan, earlier: list[Earlier]
) -> None:
    plan.ledger, sequence = memory_folder(run, stage, remember), sequence_of(run)
    claim(run, plan.ledger, "memory")
    with open_memory(run, stage, remember, plan.ledger) as memory:
        matcher = Matcher(memory.tables, plan, config.formula("key"), collects_results=config.collect_results)
        reason = _why_incomplete(run, stage) or (matcher.has_null_keys and "some items have no key")
        if sequence < memory.head.latest_sequence:
            reason = "a later run has seen newer items"
        if remember.removals and reason:
            log.warning("Loop %r removes nothing, as %s.", stage.id, reason)
        matcher.match_memory(earlier, memory, remember, sequence, may_remove=not reason)
        memory.register(run, plan)


def _why_incomplete(run: Run, stage: Stage) -> str | None:
    """A record that an earlier stage has left out would be taken for one that has vanished."""
    for earlier in run.pipeline.upstream(stage):
        outcome = run.outcome(earlier.id)
        if outcome is None or outcome.error or outcome.failed_records or outcome.inner_failures:
            return f"stage {earlier.id!r} has left out records that failed"
    return None


def _uses_record_key(stage: Stage) -> bool:
    paths = (path for tree in filter(None, body_trees(stage)) for path in references(tree))
    return any(path[:2] in (("record",), ("record", "key")) for path in paths)
