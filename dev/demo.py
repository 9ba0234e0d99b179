"""`make run`: starts Airflow, runs the tutorial through its scheduler, and serves until Ctrl-C."""

import os
import signal
import sys
import time
from pathlib import Path

from dev.local_airflow import AirflowError, LocalAirflow

ROOT = Path(__file__).parent.parent
TUTORIAL = "batch-processing"
SETTINGS = {
    # A file that is dropped in shows within seconds.
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "5",
    "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": "10",
    "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
    # A task that ends does not wake the scheduler, so each task of a chain waits this long. The default is a second.
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.2",
}


def serve(airflow: LocalAirflow) -> None:
    print("Running the tutorial...", flush=True)
    run = airflow.trigger(TUTORIAL)
    if run.wait() != "success":
        raise AirflowError(f"The tutorial failed:\n{run.log('result')}")
    summary = run.xcom()["summary"]
    print(
        f"""
  {summary["total_items"]} items, {summary["high_value_count"]} of high value
  total {summary["total_value"]}, high-value total {summary["high_value_total"]}, average {summary["average_value"]}

  Airflow   {airflow.url}/dags/{TUTORIAL}
  Login     admin / {airflow.password("admin")}

Drop a *.pipeline.json or *.pipeline.yaml into dags/ and it becomes a DAG. Ctrl-C stops Airflow.""",
        flush=True,
    )
    while True:
        airflow.check()
        time.sleep(1)


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    port, home = int(os.environ.get("PORT", 8080)), Path(os.environ.get("STATE", ROOT / ".airflow"))
    print(f"Starting Airflow, with its state in {home}...", flush=True)
    try:
        with LocalAirflow(home, ROOT / "dags", port, SETTINGS) as airflow:
            try:
                serve(airflow)
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C would leave processes behind.
    except KeyboardInterrupt:
        print("\nAirflow has stopped.")
    except AirflowError as error:
        sys.exit(f"{error} Try: make run PORT={port + 1}" if "in use" in str(error) else str(error))


if __name__ == "__main__":
    main()
