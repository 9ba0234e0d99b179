"""Runs test files, and reports as pytest does."""

import io
import logging
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from airflow_batch.cli.testing.cases import file_beside, load_cases
from airflow_batch.cli.testing.checking import faults_of
from airflow_batch.errors import BatchError, plural
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, find_pipelines, load_pipeline
from airflow_batch.pipeline.discovery import SUFFIXES, TEST_SUFFIXES, stem_of
from airflow_batch.services.masking import masked

_STYLES = {"failed": "red", "passed": "green", "error": "red"}
_LONGEST_LOG = 40
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class CaseResult:
    file: Path
    name: str
    state: Literal["passed", "failed", "error"]
    """An error is a file that cannot be run at all."""
    message: str = ""
    log: str = ""
    seconds: float = 0


def find_tests(paths: list[Path]) -> list[Path]:
    """The test files that these folders hold, these pipelines have, or these are."""
    files: list[Path | None] = []
    for path in paths:
        if path.is_dir():
            found: list[Path | None] = [*find_pipelines(path, TEST_SUFFIXES)]
        else:
            found = [file_beside(path, TEST_SUFFIXES) if path.name.endswith(SUFFIXES) else path] * path.exists()
        if not any(found):
            raise InvalidInputError(
                f"{path}: There is no test here. NAME.test.json tests the NAME.pipeline.* beside it."
            )
        files += found
    return list({file.resolve(): file for file in files if file}.values())


def run_file(file: Path, keyword: str) -> Iterator[CaseResult]:
    stem = stem_of(file, TEST_SUFFIXES)
    # A file that is only included has no `.pipeline` in its name, and can have tests all the same.
    if (path := file_beside(file, (*SUFFIXES, ".json", ".yaml", ".yml"))) in (None, file) or path is None:
        yield CaseResult(file, "", "error", f"There is no {stem}.pipeline.json, or YAML of that name, beside {file}.")
        return
    try:
        cases = load_cases(file, pipeline := load_pipeline(path))
    except InvalidPipelineError as error:
        yield CaseResult(file, "", "error", str(error))
        return
    for case in cases:
        if keyword.lower() in case.name.lower():
            started = time.monotonic()
            with _captured() as log:
                message = masked("\n".join(faults_of(case, pipeline)))
            state: Literal["passed", "failed"] = "failed" if message else "passed"
            yield CaseResult(file, case.name, state, message, masked(log.getvalue()), time.monotonic() - started)


@contextmanager
def _captured() -> Iterator[io.StringIO]:
    """What is logged and printed meanwhile, which is of interest only if the test fails."""
    handler, root = logging.StreamHandler(log := io.StringIO()), logging.getLogger()
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        with redirect_stdout(log), redirect_stderr(log):
            yield log
    finally:
        root.removeHandler(handler)
        root.setLevel(level)


class Report:
    def __init__(self, console: Console) -> None:
        self._console, self._started = console, time.monotonic()
        self.results: list[CaseResult] = []

    def add(self, result: CaseResult) -> None:
        self.results.append(result)
        self._console.print(Text.assemble(f"{_title(result)} ", (result.state.upper(), _STYLES[result.state])))

    def close(self) -> None:
        console = self._console
        for result in (each for each in self.results if each.state != "passed"):
            console.print()
            console.print(Text(f"___ {_title(result)} ___", "bold red"))
            console.print(Text("\n".join(f"E   {line}" for line in result.message.splitlines()), "red"))
            if lines := result.log.splitlines()[-_LONGEST_LOG:]:
                console.print(Text("\n".join(["--- Captured log ---", *lines]), "dim"))
        counts = Counter(each.state for each in self.results)
        words = {"failed": "failed", "passed": "passed", "error": plural("error", counts["error"])}
        summary = ", ".join(f"{count} {word}" for state, word in words.items() if (count := counts[state]))  # type: ignore[index]
        style = "bold green" if counts.keys() == {"passed"} else "bold red"
        console.print(Text(f"\n{summary or 'no tests ran'} in {time.monotonic() - self._started:.2f}s", style))

    def write_junit(self, path: Path) -> None:
        root = ElementTree.Element("testsuites")
        for file, group in groupby(self.results, lambda result: result.file):
            results = list(group)
            counts = Counter(each.state for each in results)
            totals = {"tests": len(results), "failures": counts["failed"], "errors": counts["error"], "skipped": 0}
            suite = _element(
                root, "testsuite", name=file, time=f"{sum(each.seconds for each in results):.3f}", **totals
            )
            for each in results:
                names = {"classname": stem_of(file, TEST_SUFFIXES), "name": each.name or file.name, "file": file}
                case = _element(suite, "testcase", time=f"{each.seconds:.3f}", **names)
                if each.state != "passed":
                    tag = "error" if each.state == "error" else "failure"
                    _element(case, tag, each.message, message=each.message.partition("\n")[0])
                    _element(case, "system-out", each.log)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
        except OSError as error:
            raise BatchError(f"Cannot write {path}: {error.strerror}.") from None


def _element(parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(
        parent, tag, {key: _NOT_XML.sub("?", str(each)) for key, each in attributes.items()}
    )
    element.text = _NOT_XML.sub("?", text)
    return element


def _title(result: CaseResult) -> str:
    return f"{result.file}::{result.name}" if result.name else str(result.file)
