"""Shows what `try` has found."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from airflow_batch.cli.testing.trace import RecordTrace, Step
from airflow_batch.cli.testing.trial import Findings
from airflow_batch.components.builtin.include import Include
from airflow_batch.errors import plural
from airflow_batch.services.masking import masked
from airflow_batch.values import encode

_SHOWN_ITEMS = 3
_LONGEST_CALL = 1000
_INDENT = "  "


class TrialView:
    def __init__(self, findings: Findings, console: Console, *, full: bool) -> None:
        self._findings, self._console, self._full = findings, console, full
        self._last_sent: dict[str, dict[str, Any]] = {}
        self._withheld, self._lacked = Counter[str](), dict[str, None]()

    def show(self) -> None:
        findings = self._findings
        for step in findings.steps:
            if step.error or not _is_preparation(step):
                self._stage(step)
        self._console.print()
        if findings.error and not any(step.error for step in findings.steps):
            self._line("", ("result", "bold"), "  ", ("failed", "red"), f"  {findings.error}", whole=True)
        elif findings.result_lacks:
            self._line("", ("result", "bold"), "  ", ("unknown", "yellow"), f"  {_needs(findings.result_lacks)}")
        elif not findings.error:
            self._line("", ("result", "bold"), f"  {self._call(findings.result)}", whole=True)
        if findings.watermark:
            now, following = findings.watermark
            sample = "" if following is None else f", and its `next` for this sample is {_json(following)}"
            self._line("", ("watermark", "bold"), f"  is {_json(now)}{sample}", whole=True)
        self._closing(findings)

    def _closing(self, findings: Findings) -> None:
        calls = ", ".join(f"{count} of {stage_id}" for stage_id, count in self._withheld.items())
        self._line("", f"Nothing was changed.{f' Calls withheld: {calls}.' if calls else ''}", whole=True)
        if self._lacked:
            advice = f"To go further, mock {', '.join(self._lacked)} in a test and add --test NAME"
            self._line("", (f'{advice}, or give a stage that only reads "effects": false.', "yellow"), whole=True)
        if findings.would_fail:
            self._line("", ("A run would fail.", "bold red"))

    def _stage(self, step: Step) -> None:
        name = Text.assemble((step.stage.id, "bold"), (f" ({step.stage.spec.component})", "dim"))
        if not step.ended:
            self._line("", name, "  ", ("not reached", "dim"))
            return
        self._step("", name, step)
        for note in step.notes:
            self._line(_INDENT, (note, "yellow"), whole=True)
        if isinstance(step.output, list) and step.began and not (step.stage.loop_stages or step.error):
            for item in step.output[: None if self._full else _SHOWN_ITEMS]:
                self._line(_INDENT, (_json(item), "dim"))
        # A malformed row, or a record that failed before any stage, as one without its key does.
        for failure in (each for each in step.failures or () if each["index"] not in step.records):
            self._line(_INDENT, (f"#{failure['index']} failed", "red"), f"  {failure['message']}", whole=True)

    def _step(self, indent: str, name: Text, step: Step) -> None:
        for number, (word, style, rest) in enumerate(self._outcomes(step)):
            label = Text(" " * len(name)) if number else name
            parts = (label, "  ", (word, style), "  " if word and rest else "", rest)
            self._line(indent, *parts, whole=word in ("failed", "would send"))
        indent += _INDENT
        width = max((len(each.stage.id) for record in step.records.values() for each in _shown(record)), default=0)
        for index, record in sorted(step.records.items()):
            self._line(indent, (f"#{index}", "bold"), f" {_json(record.item)}")
            if record.error:
                self._line(indent + _INDENT, ("failed", "red"), f"  {record.error}", whole=True)
            for each in _shown(record):
                self._step(indent + _INDENT, Text(each.stage.id.ljust(width)), each)
        for group in step.groups:
            self._step(indent, Text.assemble((group.stage.id, "bold"), (" (a group)", "dim")), group)
        if (failed := step.failed_records()) > step.allowed_failures and not step.stage.placement.in_loop:
            message = f"A run would stop here: {failed} failed, and this loop allows {step.allowed_failures:,.0f}."
            self._line(indent, (message, "red"), whole=True)

    def _outcomes(self, step: Step) -> Iterator[tuple[str, str, str]]:
        """The lines of a step: each a word, its style, and the details."""
        for sent in step.sent:
            self._withheld.update([] if step.is_mocked else [step.stage.id])
            for config in sent if isinstance(sent, list) else [sent]:
                yield "would send", "cyan", self._news(step.stage.id, config)
        if step.lacks:
            self._lacked[step.lacks] = None
            yield "stopped", "yellow", _needs(step.lacks)
        elif step.error:
            yield "failed", "red", step.error.removeprefix(f"Stage {step.stage.id!r} failed: ")
        elif not step.began:
            yield "skipped", "dim", ""
        elif step.stage.loop_stages:
            yield "", "", _counts(step)
        elif not step.ended and step.stage.spec.budget is not None:
            yield "stopped", "yellow", "the budget is spent"
        elif not step.ended:
            yield "filtered out", "magenta", ""
        elif step.stage.placement.bulk and not step.sent:
            yield "in a group", "dim", "" if step.keeps_value else _json(step.output)
        elif step.is_mocked and not step.stage.placement.bulk:
            yield "mocked", "blue", _json(step.output)
        elif step.sent:
            return
        elif step.keeps_value:
            yield "passed", "dim", ""
        elif isinstance(step.output, list) and not step.stage.placement.in_loop:
            yield "", "", f"{'the first ' * step.is_cut}{len(step.output):,} {plural('item', len(step.output))}"
        else:
            yield "", "", f"{'the first of ' * step.is_cut}{_json(step.output)}"

    def _news(self, stage_id: str, config: dict[str, Any]) -> str:
        """A stage's first call in full, and of each further one the fields that have changed."""
        before, self._last_sent[stage_id] = self._last_sent.get(stage_id), config
        if before is None or self._full:
            return self._call(config)
        changed = {key: value for key, value in config.items() if _json(value) != _json(before.get(key))}
        if not changed:
            return "the same again"
        return self._call(config) if changed.keys() == config.keys() else f"{{..., {self._call(changed)[1:]}"

    def _call(self, value: Any) -> str:
        text = _json(value if self._full else _abridged(value))
        return text if self._full or len(text) <= _LONGEST_CALL else f"{text[:_LONGEST_CALL]}..."

    def _line(self, indent: str, *parts: Any, whole: bool = False) -> None:
        """Data may hold a secret, or the characters that control a terminal."""
        line = Text(indent)
        for part in parts:
            text, style = part if isinstance(part, tuple) else (part, "")
            if isinstance(text, str):
                text = masked(text).replace(self._findings.output_dir, "<output_dir>")
                text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
                text = Text(text.replace("\n", f"\n{indent}{_INDENT * 2}"), style)
            line.append_text(text)
        if not (whole or self._full):
            line.truncate(self._console.width, overflow="ellipsis")
        self._console.print(line)


def _shown(record: RecordTrace) -> Iterator[Step]:
    """Of an include that was skipped or mocked, its own line is enough."""
    for step in record.steps.values():
        if step.error or step.lacks or not (_is_preparation(step) or (step.stage.included_by and not step.began)):
            yield step


def _is_preparation(step: Step) -> bool:
    """Whether it is one of the stages that an include adds to compute its file's input."""
    return issubclass(step.stage.component, Include) and step.stage.spec.config.get("result") is None


def _needs(stage_id: str) -> str:
    return f"needs the output of {stage_id}"


def _counts(loop: Step) -> str:
    counts = Counter(map(_fate, loop.records.values()))
    if loop.stats:  # The observer hears neither of those that were done before nor of those that failed at once.
        counts["failed"] = loop.stats["failed"]
        counts["done by an earlier run"] = loop.stats["total"] - counts.total()
    total, taken = loop.total or 0, counts.total()
    amount = f"{f'{taken:,} of ' * (taken < total)}{total:,} {plural('record', total)}"
    return ": ".join(filter(None, [amount, ", ".join(f"{count} {fate}" for fate, count in counts.items() if count)]))


def _fate(record: RecordTrace) -> str:
    if record.error or any(step.error for step in record.steps.values()):
        return "failed"
    if record.lacks:
        return "stopped"
    return "filtered" if any(step.began and not step.ended for step in record.steps.values()) else "succeeded"


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _abridged(member) for key, member in value.items()}
    if isinstance(value, list):
        more = len(value) - _SHOWN_ITEMS
        return [*map(_abridged, value[:_SHOWN_ITEMS]), f"<{more:,} more>"] if more > 1 else [*map(_abridged, value)]
    return value


def _json(value: Any) -> str:
    return msgspec.json.format(encode(value), indent=0).decode()
