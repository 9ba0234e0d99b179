"""The check that keeps a list which was cut off from emptying its destination."""

from airflow_batch.errors import BatchError

FEW_REMOVALS = 10
"""So many may be removed whatever their share is, since a share says little about a short list."""


class TooManyRemovalsError(BatchError):
    """A list that is taken for the whole truth would remove more than it may."""


def check_removals(removed: int, total: int, left: int, max_percent: float | None, *, what: str, setting: str) -> None:
    """Raises if removing `removed` of the `total` would leave nothing, or passes `max_percent`. 100 allows anything.

    `left` is how many there would be afterwards, with the new ones. The message calls them `what`, such as "rows of
    'orders'", and names the `setting` that holds the percentage.
    """
    if not removed or max_percent == 100:
        return
    if not left:
        raise TooManyRemovalsError(
            f"The list is empty, so all {total:,} {what} would be removed. Nothing was changed, as the list may have "
            f"been cut off. If it is right, set {setting} to 100. See docs/memory.md."
        )
    if max_percent is not None and removed > max(FEW_REMOVALS, total * max_percent / 100):
        raise TooManyRemovalsError(
            f"{removed:,} of the {total:,} {what} would be removed. Nothing was changed, as the list may have been "
            f"cut off. If it is right, raise {setting} ({max_percent:g}); 100 allows it all. See docs/memory.md."
        )
