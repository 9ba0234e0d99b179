"""What only real processes show: records that kill theirs, and runs that start at once."""

import json
import time

import pytest

from tests.support.running import lay_out, loop, report, stage, stored_run

FILE = "test.pipeline.json"
HANDLERS = """
import ctypes, os, pathlib, resource, signal, time

def call(n):
    if n == "exit":
        os._exit(0)
    if n == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if n == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if n == "memory":
        raise MemoryError
    return n

def call_all(group):
    return [call(n) for n in group]

def wait(n):
    pathlib.Path("begun").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    return n

def large(n):
    return str(n % 10) * 1_000_000

def peak_now(text):
    return [text, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024]
"""


def handler(name, id="call", **keys):
    return stage(id, "python", {"callable": f"handlers:{name}"}, **keys)


@pytest.mark.parametrize(
    ("call", "config", "workers"),
    [
        (handler("call"), {}, "1"),
        (handler("call"), {"parallel": True}, "2"),
        (handler("call_all", bulk={"size": 4}), {}, "1"),
    ],
    ids=["sequential", "parallel", "bulk"],
)
def test_a_record_that_kills_its_process_fails_alone(call, config, workers, cli):
    items = [1, "exit", 2, 3, "segfault", 4, "killed", "memory", 5]
    lay_out({"stages": loop(call, items=items, break_on_error=False, **config)}, cli.folder, {"handlers.py": HANDLERS})
    out, err = cli("run", FILE, "--run-id", "test", "--workers", workers, "--work-dir", "work")
    assert json.loads(out) == [1, 2, 3, 4, 5]
    failures = report(cli.folder)["failures"]
    assert [(each["index"], each["type"]) for each in failures] == [(n, "CrashError") for n in (1, 4, 6, 7)]
    assert ["SIGSEGV" in failures[1]["message"], 'Record 1 ("exit")' in err] == [True, True]


def test_a_stage_that_exits_fails_the_run(cli):
    lay_out(
        {"stages": [stage("it", "python", {"callable": "handlers:call", "data": "exit"})]},
        cli.folder,
        {"handlers.py": HANDLERS},
    )
    assert "Stage 'it' failed: The process exited with status 0." in cli("run", FILE, status=1)[1]


def test_memory_does_not_follow_the_results_of_a_block(cli):
    stages = loop(handler("large"), handler("peak_now", "peak"), items=list(range(400)))
    lay_out({"stages": stages, "result": "{{max(stages.each.output[*][1])}}"}, cli.folder, {"handlers.py": HANDLERS})
    assert json.loads(cli("run", FILE)[0]) < 200


@pytest.mark.parametrize(
    ("keys", "config", "run_id", "reason"),
    [
        ({}, {}, "first", "under way in another process"),
        ({"watermark": {"initial": 0, "next": 1}}, {}, "second", "'first' is under way and uses the same watermark"),
        ({}, {"key": "@", "remember": True}, "second", "uses the same memory"),
    ],
    ids=["run id", "watermark", "memory"],
)
def test_the_second_of_two_runs_at_once_is_refused(keys, config, run_id, reason, cli):
    lay_out({**keys, "stages": loop(handler("wait"), items=[1], **config)}, cli.folder, {"handlers.py": HANDLERS})
    first = cli.start("run", FILE, "--run-id", "first", "--work-dir", "work")
    while not (cli.folder / "begun").exists():
        assert first.poll() is None
        time.sleep(0.02)
    assert reason in cli("run", FILE, "--run-id", run_id, "--work-dir", "work", status=1)[1]
    assert stored_run(cli.folder, "second") is None
    (cli.folder / "go").touch()
    assert (json.loads(first.communicate()[0]), first.returncode) == ([1], 0)
    cli("run", FILE, "--run-id", run_id, "--work-dir", "work")


def test_two_files_of_one_name_do_not_share_a_watermark(cli):
    pipeline = {
        "watermark": {"initial": 0, "next": 1},
        "stages": [stage("it", "json_transform", {"data": "{{run.watermark}}"})],
    }
    for region in ("eu", "us"):
        lay_out(pipeline, cli.folder / region)
    cli("run", f"eu/{FILE}")
    assert "eu/test.pipeline.json has the same name" in cli("run", f"us/{FILE}", status=1)[1]
    (cli.folder / "eu").rename(cli.folder / "moved")
    assert cli("run", f"moved/{FILE}")[0] == "1\n"


def test_forget_and_the_watermark_of_a_scope(cli):
    pipeline = {
        "watermark": {"initial": 0, "next": 5, "scope": "{{input.region}}"},
        "stages": loop(stage("same", "json_transform"), items=[1, 2, "2"], key="@", remember=True),
    }
    lay_out(pipeline, cli.folder)
    run = ("run", FILE, "--set", "region=eu")
    assert "skipped" in cli(*run)[1]
    assert cli("forget", FILE, "--key", "2")[0] == "each: forgot 2 records.\n"
    assert json.loads(cli(*run)[0]) == [2, "2"]
    assert "Did you mean 'each'" in cli("forget", FILE, "--stage", "eahc", status=2)[1]
    assert "--scope" in cli("watermark", FILE, status=2)[1]
    assert [cli("watermark", FILE, "--scope", region)[0] for region in ("eu", "us")] == ["5\n", "0\n"]
