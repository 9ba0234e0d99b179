import os
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from airflow_batch.columns import Column
from airflow_batch.errors import BatchError, Interrupted, LimitError, StoreError
from airflow_batch.expressions import evaluate, parse_expression
from airflow_batch.services.spilling import joining, queries, scratch
from airflow_batch.services.spilling.database import SpillMemoryError
from airflow_batch.services.spilling.items import item_key
from airflow_batch.services.spilling.queries import Batch, Key, Relation, sorted_lines
from airflow_batch.settings import MB, settings
from tests.support.expressions import Blocks
from tests.support.spilling import run_stage, spilling

SORT_120_MB = """if True:
    import os, sys
    from airflow_batch.services.spilling.queries import Batch, Key, Relation, sorted_lines
    from airflow_batch.services.spilling.scratch import SpillError
    from airflow_batch.errors import Interrupted
    import signal; signal.signal(signal.SIGTERM, Interrupted.raise_on_signal)

    def batches():
        for number in range(1200):
            if number == 1100 and len(sys.argv) > 1:
                os.kill(os.getpid(), int(sys.argv[1]))
            yield Batch([list(range(1000))], b"".join(os.urandom(50).hex().encode() + b"\\n" for _ in range(1000)))

    try:
        print(sum(map(len, sorted_lines(Relation([Key("int64")], batches)))))
    except (SpillError, Interrupted) as error:
        print(repr(error))
"""


@pytest.fixture
def spill(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "settings", lambda: replace(settings(), spill_folder=str(tmp_path)))
    return tmp_path


def sort_in_new_process(spill, *arguments, **options):
    environment = os.environ | {"AIRFLOW__BATCH__SPILL_FOLDER": str(spill), "AIRFLOW__BATCH__SPILL_MEMORY_MB": "100"}
    command = [sys.executable, "-c", SORT_120_MB, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, **options)


def small_files_only():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.slow
def test_a_full_disk_fails_clearly_and_leaves_nothing_behind(spill):
    done = sort_in_new_process(spill, preexec_fn=small_files_only)
    assert f"cannot be spilled to {spill}: File too large. Free some space" in done.stdout, done.stderr
    assert list(spill.iterdir()) == []


@pytest.mark.slow
def test_a_stopped_sort_cleans_up_and_a_killed_one_is_cleaned_up_by_the_next(spill):
    assert sort_in_new_process(spill, signal.SIGTERM.value).stdout == "Interrupted()\n"
    assert list(spill.iterdir()) == []
    assert sort_in_new_process(spill, signal.SIGKILL.value).returncode == -signal.SIGKILL
    assert any(path.is_file() for path in spill.rglob("*"))
    assert sort_in_new_process(spill).stdout == f"{1200 * 1000 * 101}\n"
    assert list(spill.iterdir()) == []


def test_a_spool_on_a_full_disk_fails_in_the_same_way(spill):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with spilling(), scratch.Spool() as spool, pytest.raises(scratch.SpillError, match="File too large"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            spool.fill([b"1\n" * 60_000])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(spill.iterdir()) == []


def test_the_folder_of_a_living_process_is_left_alone(spill):
    with scratch.spill_folder() as first:
        (first / "a").touch()
        with scratch.spill_folder():
            assert (first / "a").exists()
    assert list(spill.iterdir()) == []


@pytest.mark.parametrize("error", [StoreError("The store failed"), Interrupted()])
def test_an_error_in_the_input_comes_through_duckdb_as_it_is(spill, error):
    def batches():
        yield from [Batch([[1]], b"1\n")] * 3
        raise error

    with spilling(), pytest.raises(type(error)) as caught:
        list(sorted_lines(Relation([Key("int64")], batches)))
    assert (caught.value, list(spill.iterdir())) == (error, [])


def test_a_query_that_runs_out_of_memory_goes_on_with_more(monkeypatch):
    query, given = queries._pieces, []

    def short_of_memory(sql, tables, memory):
        given.append(memory)
        for number, piece in enumerate(query(sql, tables, memory)):
            if number == 2 * len(given) < 6:
                raise SpillMemoryError
            yield piece

    monkeypatch.setattr(queries, "_pieces", short_of_memory)
    with spilling():
        assert run_stage("sort", {"by": [{"desc": "@"}]}, items=list(range(500))) == list(range(500))[::-1]
    assert given[2] == 2 * given[1] > given[0]


def test_the_matches_of_one_item_are_held_to_the_size_of_a_record(monkeypatch):
    monkeypatch.setattr(joining, "settings", lambda: replace(settings(), max_record_mb=1))
    config, right = {"on": "k", "as": "m", "many": True}, [{"k": 1, "text": "x" * 1000}] * 1100
    assert run_stage("join", config, left=[{"k": 2}], right=right) == [{"k": 2, "m": []}]
    with pytest.raises(LimitError, match="matches of the key 1 exceed"):
        run_stage("join", config, left=[{"k": 1}], right=right)


@pytest.mark.parametrize(
    ("component", "config"),
    [("sort", {"by": ["prise"]}), ("distinct", {"key": "prise * 2"}), ("aggregate", {"metrics": {"m": "sum(prise)"}})],
)
def test_a_misspelt_column_is_an_error(component, config):
    (items := Blocks([{"price": 1}])).columns = {"price": Column("integer")}
    with pytest.raises(BatchError, match=r"no column 'prise'. Did you mean 'price'"):
        run_stage(component, config, items=items)


@pytest.mark.parametrize("look_up", [joining._in_memory, joining._in_database])
def test_many_items_with_one_large_match_come_a_few_at_a_time(look_up, monkeypatch):
    monkeypatch.setattr(joining, "_in_memory", look_up)
    key = evaluate(item_key("on", parse_expression("k")))
    chunks = joining.Joiner("left", False, "m").lines([{"k": 1}] * 200, key, [{"k": 1, "a": "x" * 100_000}], key)
    sizes = list(map(len, chunks))
    assert max(sizes) < 5 * MB < 19 * MB < sum(sizes)
