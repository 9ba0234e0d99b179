"""`airflow-batch`, with no checkpoint before the end of a range."""

from airflow_batch.cli import main
from airflow_batch.engine.loop import record_loop
from airflow_batch.engine.stages import source

if __name__ == "__main__":
    # Multiplied rather than set, so that a renamed constant is an error. A reader also commits after so many bytes.
    record_loop.CHECKPOINT_SECONDS *= 10**6
    source.SEGMENT_BYTES *= 10**6  # type: ignore[attr-defined]
    main()
