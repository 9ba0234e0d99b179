"""A table that Polars filters from file to file. A run's conf has `source` and `target`."""

from contextlib import chdir
from pathlib import Path

from airflow.sdk import DAG, task

from benchmarks.peers import columns

with DAG("table-with-polars"):

    @task
    def result(params):
        import polars as pl

        with chdir(Path(params["target"]).parent):
            columns.select(params["source"], "result.parquet")
            return pl.scan_parquet("out/result.parquet").select(pl.len()).collect().item()

    result()
