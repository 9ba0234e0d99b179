"""The sizes and intervals by which the engine cuts up its work."""

from dataclasses import dataclass

from airflow_batch.settings import MB


@dataclass(frozen=True)
class Limits:
    """None of these changes a result. The work store carries them, so whatever is given a store is given them too.

    Tests make them small, so that a few dozen records take every path that millions do.
    """

    block_bytes: int = 32 * 1024
    """Small enough for a decoded block to stay in the CPU's cache while every stage passes over it."""
    inline_bytes: int = 64 * 1024
    """A list up to this size stays in memory, and travels with the value that holds it."""
    pushdown_bytes: int = 64 * 1024
    """For a shorter list, it does not pay to compute later stages' work on the way, nor to decode records in part."""
    segment_bytes: int = 64 * MB
    """A stored list's file is ended at this size, which bounds what a reader must skip to reach an item."""
    loop_bytes_per_task: int = 2 * MB
    """So much is worth a task of its own, of records that only compiled stages touch."""
    source_bytes_per_task: int = 4 * MB
    window_blocks: int = 128
    """How far workers may run ahead of a slow record. This bounds a loop's memory."""
    small_layer_rows: int = 50_000
    """A ledger's layer of fewer rows is always merged with the next."""
    rows_per_join: int = 1_000_000
    """So many keys fit DuckDB's memory with room to spare."""

    checkpoint_seconds: float = 1.0
    progress_seconds: float = 1.0
    """How often a range publishes its progress."""
    search_step_seconds: float = 0.5
    view_seconds: float = 10.0
    """How long a process trusts what it knows of its own run's folder. A long run must notice if it is taken over."""

    first_contact_seconds: float = 30.0
    """The longest pause for a service that has never answered, whose address is more likely wrong."""
    lone_record_seconds: float = 60.0
    """How long a record is held if no other may be tried meanwhile, so that nothing tells whose fault the error is."""
    first_probe_seconds: float = 0.5
    longest_probe_seconds: float = 10.0
    outage_poll_seconds: float = 0.02
    """How often a held record looks whether its turn has come."""
