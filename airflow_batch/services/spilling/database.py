"""DuckDB, held to a memory limit and a spill folder, and kept off the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_batch.services.spilling.scratch import SpillError, on_disk, spill_folder, spill_memory
from airflow_batch.settings import MB, cores

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MEMORY_PER_THREAD = 128 * MB
_LEAST_MEMORY = 64 * MB


class SpillMemoryError(MemoryError):
    """DuckDB needs more memory than it was given, even though it spills."""


@dataclass(frozen=True)
class Database:
    connection: "DuckDBPyConnection"
    folder: Path
    """For the caller's own temporary files. It is removed with the database."""


@contextmanager
def database(memory: int | None = None, threads: int | None = None) -> Iterator[Database]:
    """An empty database. A full disk within the block is a `SpillError`, and too little memory a `SpillMemoryError`."""
    import duckdb

    memory = max(memory or spill_memory(), _LEAST_MEMORY)
    with spill_folder() as folder, on_disk():
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": f"{memory}B",
            "threads": threads or threads_for(memory),
            "temp_directory": str(folder / "duckdb"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false")  # It would be drawn on standard output.
                yield Database(connection, folder)
        except (duckdb.Error, OSError, RuntimeError) as error:
            if error.__cause__ and not isinstance(error.__cause__, Exception):
                raise error.__cause__ from None  # DuckDB wraps what a signal's handler raises.
            # An error that comes while rows are fetched through Arrow is an OSError, with only DuckDB's words.
            reason = str(error).partition("\n")[0]
            if "max_temp_directory_size" in str(error):
                raise SpillError.because("the disk is almost full") from None
            if "IO Error" in reason:
                raise SpillError.because(reason.rpartition(": ")[2]) from None
            if "Out of Memory Error" in reason:
                raise SpillMemoryError(
                    f"This list cannot be handled in {memory // MB} MB. Raise [batch] spill_memory_mb. "
                    "See docs/lists.md#memory-and-disk."
                ) from None
            raise


def threads_for(memory: int) -> int:
    """Each thread needs memory of its own, so more cores than this would only exhaust it."""
    return max(min(cores(), memory // _MEMORY_PER_THREAD), 1)
