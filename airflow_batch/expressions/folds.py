"""sum, avg, min, max and length as partial results that can be merged, so that no cut into blocks changes them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from airflow_batch.expressions.ordering import keys_within, sort_key
from airflow_batch.expressions.streams import Array, Block, reading
from airflow_batch.expressions.sums import finish_average, finish_sum, merge_totals, total


@dataclass(frozen=True)
class Fold:
    family: str
    """Folds of one family have the same partial results."""
    part: Callable[[Block], Any]
    merge: Callable[[list[Any]], Any]
    finish: Callable[[Any], Any]


def _best(choose: Callable[..., Any], values: Block) -> Block:
    return [extreme(choose, values)] if values else []


def extreme(choose: Callable[..., Any], values: Array) -> Any:
    """The `min` or the `max`."""
    if type(values) is list:
        if not values:
            return None
        keys = keys_within(values, choose.__name__)
        return choose(values) if keys is values else values[keys.index(choose(keys))]
    best: Block = []
    with reading(values) as blocks:
        for block in blocks:
            best = _best(choose, best + block)
    return best[0] if best else None


def _merge_best(choose: Callable[..., Any], partials: Iterable[Block]) -> Block:
    """Keeps the best number and the best string. That there are both is an error only when the fold finishes."""
    kinds: dict[bool, Block] = {}
    for candidates in partials:
        for candidate in candidates:
            kinds.setdefault(type(candidate) is str, []).append(candidate)
    return [choose(candidates, key=sort_key) for candidates in kinds.values()]


FOLDS = {
    "length": Fold("length", len, sum, int),
    "sum": Fold("total", partial(total, name="sum"), merge_totals, finish_sum),
    "avg": Fold("total", partial(total, name="avg"), merge_totals, finish_average),
    "min": Fold("min", partial(_best, min), partial(_merge_best, min), partial(extreme, min)),
    "max": Fold("max", partial(_best, max), partial(_merge_best, max), partial(extreme, max)),
}
