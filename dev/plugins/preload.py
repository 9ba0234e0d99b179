"""Has the tests' scheduler import the package, so that each of the thousands of tasks that it forks need not.

`make run` and the benchmarks do without this, as a real Airflow does.
"""

import os
import sys
from importlib import import_module

if os.environ.get("PRELOAD_AIRFLOW_BATCH") and "scheduler" in sys.argv:
    for component in ("foreach", "json_transform", "python", "read_file", "write_file"):
        import_module(f"airflow_batch.components.builtin.{component}")
    for module in ("factory", "engine.stages.single", "engine.stages.source"):
        import_module(f"airflow_batch.{module}")
