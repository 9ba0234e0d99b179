"""Gives a keyed loop's failed records their content afresh, from the stages that only read, such as a SELECT.

Those stages' outputs stay as they were, so no other record changes, and the next watermark does not either.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec import Raw

from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.pacing import Sharing
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.recovery.attempts import KeyFormula, key_lines
from airflow_batch.engine.run import Run, trees_of
from airflow_batch.engine.stages.base import live_sources
from airflow_batch.engine.stages.single import call_once
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.expressions import Tree, is_true, literal, struct
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import ListWriter, stored
from airflow_batch.pipeline import Stage
from airflow_batch.services.matching.digests import digests, line_table
from airflow_batch.services.matching.tables import open_tables
from airflow_batch.values import encode_lines


def fresh_items(run: Run, loop: Stage, folder: str) -> Any:
    """The loop's items as they would be now. Long lists go below `folder`."""
    fresh: dict[str, Tree] = {}
    for stage in live_sources(run, [tree := loop.trees["items"]]):
        scope = run.scope(trees_of(stage)).with_stages(fresh)
        if stage.when is None or is_true(scope.evaluate(stage.when)):
            lists = ListFactory(partial(ListWriter, run.store, folder), keeps_columns=True)
            report = call_once(stage, scope, Runtime(run.pipeline.folder, lists, Sharing(run.store)))
            fresh[stage.id] = struct({name: literal(getattr(report, name)) for name in stage.reports})
    return run.scope([tree]).with_stages(fresh).evaluate(tree)


def refreshed(previous: LoopPlan, fresh: StoredList, key: KeyFormula, plan: LoopPlan) -> StoredList:
    """The previous plan's items, in which each failed one is the `fresh` one with its key, or is gone if none has it.

    The keys of those that were replaced are noted in the new `plan`.
    """
    store, items = fresh.store, previous.own_items(fresh.store)
    failures = StageCommits.read(store, previous).failures
    with open_tables(store) as tables:

        def keyed(lines: Iterable[bytes]) -> str:
            return digests(tables, lines, key_lines(key))

        failed = keyed(encode_lines([failure["item"] for failure in block]) for block in failures.blocks())
        failed = tables.make(f"SELECT DISTINCT key FROM {failed} WHERE key IS NOT NULL")
        old, new = (
            f"{line_table(tables, each.lines())} JOIN {keyed(each.lines())} USING (idx)" for each in (items, fresh)
        )
        replacements = f"SELECT key, arg_max(item, idx) AS item FROM {new} SEMI JOIN {failed} USING (key) GROUP BY key"
        rows = tables.rows(f"""
            SELECT coalesce(new.item, old.item) FROM (FROM {old}) AS old LEFT JOIN ({replacements}) AS new USING (key)
            WHERE new.item IS NOT NULL OR key IS NULL OR key NOT IN (FROM {failed}) ORDER BY idx""")
        segments = stored((Raw(item) for (item,) in rows), store, f"{plan.folder}/items").segments
        plan.refreshed = tables.save(failed, f"{plan.folder}/refreshed.parquet")
    return StoredList(store, segments, items.columns)
