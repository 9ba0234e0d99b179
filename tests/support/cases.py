"""The cases in tests/cases: each a pipeline, with its `result`, or an `exit` status and what its message `mentions`."""

import base64
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

PIPELINE_FILE = "case.pipeline.json"


@dataclass(frozen=True)
class Case:
    topic: str
    name: str
    pipeline: dict | str
    input: dict | None = None
    files: dict | None = None
    result: Any = None
    exit: int = 0
    mentions: list | tuple = ()
    writes: dict | None = None
    file: str = PIPELINE_FILE
    env: dict | None = None

    def __str__(self):
        return f"{self.topic}: {self.name}"


CASES = [
    Case(path.stem, **case)
    for path in sorted((Path(__file__).parents[1] / "cases").glob("*.json"))
    for case in json.loads(path.read_text(encoding="utf-8"))
]


def lay_out(case, folder):
    """Writes the case's files, and returns the path of its pipeline. Its handlers write to the working directory."""
    text = case.pipeline if isinstance(case.pipeline, str) else json.dumps(case.pipeline, indent=2)
    for name, content in {case.file: text, **(case.files or {})}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else base64.b64decode(content["base64"]))
    return folder / case.file


def same(want, got):
    """Equality as JSON has it, where "<any>" stands for anything and "<time>" for a time with a zone."""
    match want, got:
        case "<any>", _:
            return True
        case "<time>", str():
            try:
                return datetime.fromisoformat(got).tzinfo is not None
            except ValueError:
                return False
        case dict(), dict():
            return set(want) == set(got) and all(same(want[key], got[key]) for key in want)
        case list(), list():
            return len(want) == len(got) and all(same(*pair) for pair in zip(want, got, strict=True))
        case (bool(), _) | (_, bool()):
            return want is got
    return want == got


def check_writes(case, folder):
    """Asserts that the run left the files that the case expects, and none that it forbids."""
    for name, want in (case.writes or {}).items():
        if want is None:
            assert not (folder / name).exists(), f"{name} was written"
            continue
        text = (folder / name).read_text(encoding="utf-8")
        got = json.loads(text) if name.endswith(".json") else text.splitlines()
        assert same(want, got), f"{name} holds {got!r}, not {want!r}"
