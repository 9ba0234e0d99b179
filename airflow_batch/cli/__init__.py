"""The `airflow-batch` command."""

import gc
import sys


def main() -> None:
    """Exits with 0 on success, 1 if a run failed, and 2 if a pipeline or its input is invalid."""
    # What the imports make lives to the end, so neither a collection nor the exit need look at it.
    gc.disable()
    from airflow_batch.cli import commands

    app = commands.application(*sys.argv[1:2])
    gc.freeze()
    # A command imports much more while it runs, and by default every few hundred objects would set off a search.
    gc.set_threshold(100_000)
    gc.enable()
    commands.run(app)
