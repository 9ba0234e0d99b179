"""The command that erases a person's data from the work store."""

from typing import Annotated

import typer

from airflow_batch.cli.running import WorkDir
from airflow_batch.cli.show import print_lines
from airflow_batch.engine.search.erasure import Erasure
from airflow_batch.errors import plural
from airflow_batch.pipeline import InvalidInputError
from airflow_batch.store import open_store


def erase(
    text: Annotated[str, typer.Argument(help="Such as an email address. Letter case is ignored.", show_default=False)],
    yes: Annotated[bool, typer.Option("--yes", help="Erase what is listed.")] = False,
    work_dir: WorkDir = None,
) -> None:
    """Remove each stored run that holds this text, and each such item and result from memories. It lists first."""
    if not text.strip():
        raise InvalidInputError("The text is blank, and nearly every run would hold it.")
    erasure = Erasure(store := open_store(work_dir), text)
    found = erasure.find()
    print_lines(f"run     {run.manifest.pipeline}  {run.manifest.run_id}" for run in found.runs)
    print_lines(f"run     {store.address(home)}" for home in found.leftovers)
    print_lines(f"memory  {folder}  {count:,} {plural('record', count)}" for folder, count in found.memories.items())
    print_lines(f"left    {store.location}/{key}" for key in found.kept)
    runs, records = len(found.runs) + len(found.leftovers), sum(found.memories.values())
    amount = f"{runs:,} {plural('run', runs)} and {records:,} remembered {plural('record', records)}"
    if not (runs or records):
        print("No stored run and no memory holds that text.")
    elif yes:
        erasure.erase(found)
        print(f"Erased {amount}. Airflow's own XComs, logs and run confs may hold the text too.")
    else:
        print(f"Would erase {amount}. Nothing has been changed: add --yes to erase them.")
    if found.kept:
        print("The files that are marked `left` are yours to edit or delete.")
