"""Runs contenders in turn, keeps the best time of each, and checks that they agree."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmarks import answers, data

ROOT = Path(__file__).parent.parent
PEERS = ROOT / ".venv" / "peers"
"""Where `make bench` installs dag-factory."""
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "DO_NOT_TRACK": "1",  # dag-factory would report on its use.
    "no_proxy": "127.0.0.1",
}


class BenchError(Exception):
    pass


@dataclass
class Measure:
    seconds: float
    mb: float | None = None
    answer: Any = None
    files: dict[str, str] = field(default_factory=dict)


@dataclass
class Row:
    case: str
    peer: str
    seconds: float
    peer_seconds: float | None
    mb: float | None
    peer_mb: float | None
    target: str
    met: bool
    note: str


def row(case: str, ours: Measure, peer: str, theirs: Measure | None, target: str, met: bool, note: str = "") -> Row:
    seconds, mb = (theirs.seconds, theirs.mb) if theirs else (None, None)
    return Row(case, peer, ours.seconds, seconds, ours.mb, mb, target, met, note)


def faster(case: str, ours: Measure, peer: str, theirs: Measure, times: float, note: str = "") -> Row:
    target = "no slower" if times == 1 else f"{times:g}x faster"
    return row(case, ours, peer, theirs, target, theirs.seconds >= times * ours.seconds, note)


class Contender(Protocol):
    def run(self, folder: Path, verbose: bool) -> Measure:
        """Does the work once in this empty folder, with any output files in its `out`."""


@dataclass
class Command:
    """A whole process, start-up included, which prints its answer as JSON."""

    arguments: list[str]
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    times_itself: bool = False
    """It prints `{"seconds": ..., "answer": ...}` instead."""
    effects: Callable[[], Any] | None = None
    """Takes away what it left in a service, which then stands for its answer."""

    def run(self, folder: Path, verbose: bool) -> Measure:
        for name, text in self.files.items():
            (folder / name).write_text(text)
        env = {**ENVIRONMENT, "AIRFLOW_HOME": str(folder / "home"), **self.env}
        if verbose:
            line = shlex.join(["env", *(f"{name}={value}" for name, value in env.items()), *self.arguments])
            print(f"  cd {shlex.quote(str(folder))} && {line}", file=sys.stderr)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        command = [sys.executable, "-IS", str(ROOT / "benchmarks/stopwatch.py"), "usage", *self.arguments]
        done = subprocess.run(command, cwd=folder, env=inherited | env, capture_output=True, text=True)
        if done.returncode:
            raise BenchError(f"{shlex.join(self.arguments)} failed:\n{done.stderr[-3000:]}")
        seconds, mb = map(float, (folder / "usage").read_text().split())
        answer = json.loads(done.stdout or "null")
        if self.times_itself:
            seconds, answer = answer["seconds"], answer["answer"]
        return Measure(seconds, mb, self.effects() if self.effects else answer)


def ours(
    pipeline: dict[str, Any], *, launcher: str = "", files: dict[str, str] | None = None, **options: Any
) -> Command:
    """`airflow-batch run`. Of the `options`, `source` is the file to read and the others are a `Command`'s."""
    program = [sys.executable, "-m", launcher] if launcher else [str(Path(sys.executable).with_name("airflow-batch"))]
    arguments = [*program, "run", "bench.pipeline.json", "--work-dir", "store"]
    if source := options.pop("source", None):
        arguments += ["--set", f"source={source}", "--set", "target=out"]
    return Command(arguments, {"bench.pipeline.json": json.dumps(pipeline, indent=2), **(files or {})}, **options)


def call(function: str, *arguments: object, **options: Any) -> Command:
    """A process that calls one function, `module:name` below this package."""
    return Command([sys.executable, "-m", "benchmarks.call", function, *map(str, arguments)], **options)


def check_agreement(measures: Iterable[Measure]) -> None:
    first, *others = [(answers.rounded(each.answer), each.files) for each in measures]
    for other in others:
        if other != first:
            raise BenchError(f"The contenders disagree:\n  {first!s:.1000}\n  {other!s:.1000}")


class Bench(ExitStack):
    """What the cases of one part share: sizes, data, servers, and the measurements so far."""

    def __init__(self, cache: Path, scale: float = 1, repeat: int | None = None, verbose: bool = False) -> None:
        super().__init__()
        self.cache, self.scale, self.repeat, self.verbose = cache, scale, repeat, verbose
        self._measured: dict[str, Measure] = {}
        self._shared: dict[object, Any] = {}
        cache.mkdir(parents=True, exist_ok=True)

    def size(self, count: int) -> int:
        return max(8, round(count * self.scale))

    def file(self, name: str, count: int) -> Path:
        return data.cached(self.cache, name, count)

    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self.cache))
        if not self.verbose:
            self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def server(self, start: Callable[["Bench"], AbstractContextManager[Any]]) -> Any:
        """Started by the first case that needs it, and stopped after the part's last."""
        if start not in self._shared:
            self._shared[start] = self.enter_context(start(self))
        return self._shared[start]

    def once(self, make: Callable[["Bench"], Any]) -> Any:
        """Made by the first case that needs it."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def race(self, *contenders: Contender, repeat: int = 3) -> list[Measure]:
        measures = self.measure(*contenders, repeat=repeat)
        check_agreement(measures)
        return measures

    def measure(self, *contenders: Contender, repeat: int = 3) -> list[Measure]:
        """Each one's best time and highest peak. They take turns, so that a slow spell of the machine hits all."""
        fresh = {repr(each): each for each in contenders if repr(each) not in self._measured}
        runs: dict[str, list[Measure]] = {key: [] for key in fresh}
        for turns_left in reversed(range(self.repeat or repeat)):
            for key, contender in fresh.items():
                runs[key].append(self._run(contender, is_last=not turns_left))
        for key, (*earlier, last) in runs.items():
            check_agreement(Measure(0, answer=each.answer) for each in runs[key])
            for each in earlier:
                last.seconds, last.mb = min(last.seconds, each.seconds), max(last.mb or 0, each.mb or 0)
            self._measured[key] = last
        return [self._measured[repr(each)] for each in contenders]

    def _run(self, contender: Contender, is_last: bool) -> Measure:
        folder, keep = self.folder(), self.verbose and is_last
        (folder / "out").mkdir()
        os.sync()  # Or this run would pay for writing out the files of the one before.
        measure = contender.run(folder, keep)
        if is_last:
            measure.files = {path.name: answers.digest(path) for path in (folder / "out").iterdir()}
        if not keep:
            shutil.rmtree(folder)
        return measure
