"""`airflow-batch`, with no checkpoint before the end of a range."""

from airflow_batch.cli import main
from airflow_batch.limits import Limits
from airflow_batch.store import Store

if __name__ == "__main__":
    Store.limits = Limits(checkpoint_seconds=1e6, segment_bytes=10**15)  # A reader also commits after so many bytes.
    main()
