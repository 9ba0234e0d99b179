"""`run` and `redrive`, as real processes."""

import json
import os
import pty
import resource
import select
import shlex
import signal
import time
from collections import Counter

import pytest

from tests.support.running import lay_out, loop, stage, transform

FILE = "test.pipeline.json"
RUN = ("run", FILE, "--run-id", "one")
HANDLERS = """
import os, subprocess, time
from pathlib import Path

def call(n):
    if n == 2 and Path("broken").exists():
        raise ValueError("refused")
    with open("calls", "a") as calls:
        calls.write(f"{n} {os.getpid()}\\n")
    while n % 10 == 5 and Path("held").exists():
        time.sleep(0.01)
    return n

def noisy(n):
    print("from print")
    subprocess.run(["echo", "from a subprocess"])
    return n
"""
TWENTY = list(range(20))


def calling(cli, *flags, name="call", items=TWENTY, **config):
    stages = loop(stage("call", "python", {"callable": f"handlers:{name}"}), items=items, **config)
    lay_out({"stages": stages}, cli.folder, {"handlers.py": HANDLERS, "calls": "", **dict.fromkeys(flags, "")})


def calls(cli):
    """Each call's item and process."""
    return [tuple(map(int, line.split())) for line in (cli.folder / "calls").read_text().splitlines()]


def repeated(cli):
    return {n for n, count in Counter(n for n, _ in calls(cli)).items() if count > 1}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def held(cli, workers, **config):
    """A run in which each process has done five records, and is held up by the sixth."""
    calling(cli, "held", parallel=workers > 1, max_parallel=workers, **config)
    process = cli.start(*RUN, "--workers", str(workers))
    wait_until(lambda: len(calls(cli)) == 6 * workers)
    return process


def follow_the_hint(cli, err):
    return cli(*shlex.split(err.rpartition("airflow-batch ")[2]))


def test_no_redrive_is_suggested_that_would_be_refused(cli):
    count = stage("count", "variable_set", {"name": "n", "value": "{{ context.n + 1 }}"})
    stages = loop(transform("invert", "1 / @"), count, items=[1, 0], variables={"n": 0}, max_failed_records=1)
    lay_out({"stages": stages}, cli.folder)
    _, err = cli(*RUN)

    assert "airflow-batch redrive" not in err
    assert "its failed records cannot run again" in err


def test_standard_output_is_the_result_alone(cli):
    calling(cli, name="noisy", items=[1, 2], parallel=True)
    out, err = cli("run", FILE, "--workers", "2")
    assert json.loads(out) == [1, 2]
    assert err.count("from print") == err.count("from a subprocess") == 2


def test_input_and_set(cli):
    schema = {"properties": {"code": {"type": "string"}, "n": {"type": "integer"}, "k": {"default": 1}}}
    lay_out({"input": schema, "stages": [transform("t", "@")]}, cli.folder)
    out, _ = cli(*RUN, "--input", "-", "--set", "code=007", input='{"n": 2, "code": "x"}')
    assert json.loads(out) == {"code": "007", "n": 2, "k": 1}
    assert "--restart" in cli(*RUN, "--set", "n=3", status=2)[1]
    assert json.loads(cli(*RUN, "--set", "n=3", "--restart")[0]) == {"n": 3, "k": 1}
    assert "JSON object" in cli(*RUN, "--input", "-", input="[]", status=2)[1]


def test_an_invalid_pipeline_and_an_unknown_run_exit_with_2(cli):
    calling(cli)
    assert "no run 'other'" in cli("redrive", FILE, "--run-id", "other", status=2)[1]
    (cli.folder / FILE).write_text('{\n"stages": 5}')
    assert f"{FILE}, line 2" in cli(*RUN, status=2)[1]


@pytest.mark.parametrize(("limit", "status", "row"), [(0, 1, "20 2 1 0 17"), (1, 0, "20 19 1 0 0")])
def test_the_closing_table_and_the_command_to_redrive(limit, status, row, cli):
    calling(cli, "broken", max_failed_records=limit)
    out, err = cli("run", FILE, "--work-dir", "my work", status=status)
    assert bool(out) == (status == 0)
    assert f"stage total succeeded failed filtered unprocessed seconds each {row}" in " ".join(err.split())
    assert err.count("1 x ValueError in 'call', first at record 2 (2): refused") == 1
    (cli.folder / "broken").unlink()
    assert (json.loads(follow_the_hint(cli, err)[0]), repeated(cli)) == (TWENTY, set())


def test_pipes_that_close_early_do_not_fail_the_run(cli):
    lay_out({"stages": loop(stage("say", "logger"), items=[1])}, cli.folder)
    process = cli.start(*RUN)
    process.stdout.close(), process.stderr.close()
    assert process.wait(60) == 0


def test_a_result_that_cannot_be_written_is_an_error(cli):
    calling(cli)
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert "No space left" in cli(*RUN, stdout=full, status=1)[1]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_commits_what_is_done(stop, workers, cli):
    process = held(cli, workers)
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out, "Traceback" in err) == (1, "", False)
    (cli.folder / "held").unlink()
    assert json.loads(follow_the_hint(cli, err)[0]) == TWENTY
    assert repeated(cli) <= {5, 15}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_runner_that_is_killed_leaves_no_worker_and_is_resumed(workers, cli):
    process = held(cli, workers, block_size=2)
    process.kill()
    process.communicate(timeout=60)  # The pipes stay open for as long as any worker lives.
    (cli.folder / "held").unlink()
    assert json.loads(cli(*RUN)[0]) == TWENTY
    assert repeated(cli) <= {4, 5, 14, 15}


def test_a_worker_that_is_killed_is_replaced(cli):
    process = held(cli, 2, block_size=2)
    os.kill(dict(calls(cli))[15], signal.SIGKILL)
    (cli.folder / "held").unlink()
    out, err = process.communicate(timeout=60)
    assert (json.loads(out), repeated(cli)) == (TWENTY, {14, 15})
    assert "range 1 died" in err


def test_a_full_disk_stops_the_run_and_it_resumes(cli):
    wide = transform("t", f"concat(to_string(@), '{'x' * 1000}')")
    stages = loop(wide, items=list(range(200)), break_on_error=False, parallel=True, items_per_task=100)
    lay_out({"stages": stages, "result": "{{stages.each.stats.succeeded}}"}, cli.folder)
    _, err = cli(*RUN, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert "[batch] work_store" in err
    assert list(cli.folder.rglob("*.part")) == []
    assert follow_the_hint(cli, err)[0] == "200\n"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(is_terminal, cli):
    calling(cli, "held")
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    cli.environment |= {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    process, shown = cli.start(*RUN, stderr=theirs), bytearray()

    def has_shown_progress():
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return b"5 succeeded" in shown

    wait_until(has_shown_progress)
    (cli.folder / "held").unlink()
    assert json.loads(process.communicate(timeout=60)[0]) == TWENTY
    os.close(ours), os.close(theirs)
    assert b"25%" in shown
    assert ("━".encode() in shown) == (b"\x1b" in shown) == is_terminal
