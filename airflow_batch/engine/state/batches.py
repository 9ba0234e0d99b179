"""What a source that acknowledges has handed over, and what it has been told of that.

A source has one batch at a time. It lies outside the run that took it, since the next run must finish it even if that
run has been cleaned away.
"""

from msgspec import Struct

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.services.queues.broker import Delivery
from airflow_batch.store import Store, key_part

LONGEST_RETENTION = 14 * 86400
"""How long a message is expected back. It is the longest that SQS keeps one."""


class Batch(Struct, omit_defaults=True):
    run: str = ""
    """The folder of the run that has taken it."""
    run_id: str = ""
    last_given_to: str = ""
    """The id of the last run whose batch was not empty."""
    series: str = ""
    """The same for as long as the source only delivers again what it has delivered, and has let go of nothing."""
    held: list[Delivery] = []
    """What is not done, or not yet."""
    done: list[Delivery] = []
    """What is done, and is still to be acknowledged."""
    is_open: bool = False
    """Whether the source is still to be told."""
    has_let_go: bool = False
    """Whether any of it has ever been found done."""
    owed: dict[str, float] = {}
    """The ids that are done and that the source could not let go of, each with the time when that happened."""


class Share(Struct):
    """What a run knows of the batch that one of its stages has taken."""

    folder: str
    """The source's, as `source_folder` gives it."""
    series: str
    at: int
    """When it was taken, in milliseconds."""
    is_done: bool
    """Whether all of it is done, so that no other run will be given any."""


def source_folder(pipeline: str, stage_id: str, resource: str) -> str:
    return f"acknowledgements/{key_part(pipeline)}/{key_part(stage_id)}/{key_part(resource)[-10:]}"


def read_batch(store: Store, folder: str) -> Batch:
    return store.load(f"{folder}/batch.json", Batch) or Batch()


def save_batch(store: Store, folder: str, batch: Batch) -> None:
    store.save(f"{folder}/batch.json", batch, durable=True)


def read_share(run: StoredRun, stage_id: str) -> Share | None:
    return run.store.load(f"{run.stage_folder(stage_id)}/share.json", Share)


def save_share(run: StoredRun, stage_id: str, share: Share) -> None:
    run.store.save(f"{run.stage_folder(stage_id)}/share.json", share, durable=True)


def later_reader(run: StoredRun, stage_id: str) -> str | None:
    """The id of a run to which the stage's source has given anything since this one read from it."""
    share = read_share(run, stage_id)
    if share is None or (batch := read_batch(run.store, share.folder)).run == run.folder:
        return None
    return batch.last_given_to if batch.last_given_to not in ("", run.manifest.run_id) else None


def why_overtaken(run: StoredRun) -> str | None:
    """Rule 3: why the run may not go on, if what it has not acknowledged has since been offered to another run."""
    for stage_id in run.manifest.stages:
        share = read_share(run, stage_id)
        if share and not share.is_done and (batch := read_batch(run.store, share.folder)).run != run.folder:
            return (
                f"Run {batch.run_id!r} has read from the source of stage {stage_id!r} since this one did, so what this "
                "run has left undone is no longer its own, and could be done twice. Leave it to the next run. "
                "See docs/queues.md."
            )
    return None
