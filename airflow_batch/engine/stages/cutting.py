"""Where a loop's items are cut into ranges."""

from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.stages.base import Capacity
from airflow_batch.lists.stored import StoredList
from airflow_batch.pipeline import Stage

FEW_ITEMS = 16


def items_per_range(stage: Stage, config: ForEach, items: StoredList, capacity: Capacity, has_hooks: bool) -> int:
    total = len(items)
    at_least = _ceiling(total, capacity.most_ranges)
    if config.ordered_by is not None:
        return max(total, 1)
    if config.items_per_task != "auto":
        return max(config.items_per_task, at_least)

    bulks = [each.spec.bulk for each in stage.loop_stages if each.spec.bulk]
    if total <= FEW_ITEMS and (bulks or has_hooks):
        return max(total, 1)
    if total <= FEW_ITEMS and capacity.shows_items:
        return max(at_least, 1)

    group = max((bulk.size or 1 for bulk in bulks), default=1)
    worthwhile = total // group if stage.waits else items.size // items.store.limits.loop_bytes_per_task
    ranges = max(min(capacity.ranges, config.max_parallel, worthwhile), 1) if config.parallel else 1
    return max(_ceiling(total, ranges * group) * group, at_least, 1)


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
