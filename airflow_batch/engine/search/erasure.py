"""Finds all that the work store holds of some text, such as a person's address, and erases it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import DecodeError

from airflow_batch.engine.recovery.claims import is_under_way
from airflow_batch.engine.recovery.ledger import Ledger, open_ledger
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.search.finding import checked_text
from airflow_batch.engine.search.index import update_index
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.lists.stored import Segment, StoredList
from airflow_batch.settings import MB
from airflow_batch.stats import SUCCEEDED
from airflow_batch.store import Store
from airflow_batch.values import decode, encode

_USERS_VALUES = frozenset(
    {"json", "variables", "value", "extra", "folds", "findings", "message", "error", "label", "current_item"}
    | {"locations", "notes", "pause", "watermark", "run_id"}
)
"""The members of the store's own files below which a record's values may lie. The rest are counts, times and names."""
_OWN_VALUES = frozenset({"stats", "revision", "owner", "moved", "series"})
_ESCAPED_OR_NOT_UTF8 = re.compile(r"[\\\ufffd]")
_ENDLESS = 2**62


@dataclass
class Findings:
    """The places in the work store that hold the text."""

    runs: list[StoredRun] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    """The folders of runs whose removal was cut off."""
    memories: dict[str, int] = field(default_factory=dict)
    """For each ledger's folder, how many of its keys are concerned."""
    kept: list[str] = field(default_factory=list)
    """The keys of the files that are the user's to edit: those in `run.output_dir`, and watermarks."""


class Erasure:
    """The search for one text in a work store, and its removal.

    The text counts in any letter case, and in any value, but not in the name of a field.
    """

    def __init__(self, store: Store, text: str) -> None:
        self._store, self._text = store, checked_text(text).casefold()

    def find(self) -> Findings:
        store, findings = self._store, Findings()
        for home in (f"runs/{part}/{name}" for part in store.names("runs") for name in store.names(f"runs/{part}")):
            if any(map(self._is_in_file, store.sizes(home))):
                if run := StoredRun.at(store, home):
                    findings.runs.append(run)
                else:
                    findings.leftovers.append(home)
        for folder in self._ledgers():
            with open_ledger(store, folder) as ledger:
                if count := len(self._keys_in(ledger)[0]) or int(self._is_in(ledger.head.variables)):
                    findings.memories[folder] = count
        homes = tuple(f"outputs/{run.home.removeprefix('runs/')}/" for run in findings.runs)
        findings.kept = [key for key in store.sizes("outputs") if key.startswith(homes) or self._is_in_output(key)]
        findings.kept += filter(self._is_in_file, store.sizes("watermarks"))
        return findings

    def erase(self, findings: Findings) -> None:
        store = self._store
        if going := next(filter(is_under_way, findings.runs), None):
            raise BatchError(
                f"Run {going.manifest.run_id!r} of {going.manifest.pipeline!r} holds that text and is under way, so "
                "nothing was erased. Try again once it has ended."
            )
        for run in findings.runs:
            remove(run)
        for home in findings.leftovers:
            store.delete(home)
        for folder in self._ledgers():  # After the runs, whose removal hands their journals to the ledgers.
            with open_ledger(store, folder) as ledger:
                self._erase_from(ledger)
        for pipeline in {run.manifest.pipeline for run in findings.runs}:
            update_index(store, pipeline)

    def _ledgers(self) -> list[str]:
        keys = (key for root in ("memory", "takeovers") for key in self._store.sizes(root))
        return sorted(key.removesuffix("/head.json") for key in keys if key.endswith("/head.json"))

    def _keys_in(self, ledger: Ledger) -> tuple[set[str], set[str]]:
        """The keys that have the text in any of their rows, and those that have it in their latest row."""

        def keys(table: str) -> set[str]:
            rows = ledger.tables.rows(f"SELECT key::VARCHAR, item, result FROM {table}")
            return {key for key, *values in rows if any(value and self._is_in_lines(value) for value in values)}

        if not ledger.head.has_attempts:
            return set(), set()
        attempts = ledger.attempts()
        anywhere = {key for layer in ledger.head.layers for key in keys(ledger.tables.open(layer.key))}
        return anywhere, keys(attempts) if anywhere else set()

    def _erase_from(self, ledger: Ledger) -> None:
        import pyarrow as pa

        anywhere, latest = self._keys_in(ledger)
        if self._is_in(ledger.head.variables):
            ledger.head.variables = None
            ledger.save()
        if anywhere:  # Replacing the rows also drops those that later ones have hidden.
            keys = ledger.tables.load([{"key": pa.array(list(latest), pa.string())}], "key::UUID AS key")
            gone = ", ".join(f"if(is_erased, NULL, {name}) AS {name}" for name in ("item", "result", "content"))
            ledger.replace(f"""(
                SELECT * EXCLUDE (is_erased) REPLACE ({gone}, if(is_erased, NULL, spelling) AS spelling,
                    settled OR (is_erased AND mark = {SUCCEEDED}) AS settled)
                FROM (SELECT *, key IN (FROM {keys}) AS is_erased FROM {ledger.attempts()}))""")

    def _is_in_file(self, key: str) -> bool:
        """Whether one of the store's own files holds the text.

        Only JSON, JSON Lines and frames of columns are read. A run's other files hold digests, or a byte for each
        record.
        """
        name = key.rpartition("/")[2]
        if name.endswith(".json"):
            data = self._store.get(key) or b""
            if not self._may_be_in(data):
                return False
            with suppress(DecodeError):
                value = decode(data)
                is_users = name.startswith(("input-", "file-")) or "/state/" in key
                return self._is_in(value) if is_users else any(map(self._is_in, _users_values(value)))
            return self._text in data.decode(errors="replace").casefold()
        if name.endswith(".frames"):
            with suppress(StoreError):  # A list that is said to be endless ends as one that is cut short.
                frames = StoredList(self._store, [Segment(key, _ENDLESS, 0, frame_bytes=1)])
                return any(map(self._is_in_lines, frames.lines()))
        return name.endswith(".jsonl") and any(map(self._is_in_lines, self._pieces(key)))

    def _is_in_output(self, key: str) -> bool:
        """Whether a file that a stage has written holds the text. Compressed or binary content is not seen."""
        with suppress(BatchError):  # The user chose its name, which need not be one that the store can open.
            return any(self._text in piece.decode(errors="replace").casefold() for piece in self._pieces(key))
        return False

    def _pieces(self, key: str) -> Iterator[bytes]:
        if file := self._store.open(key):
            with self._store.guard(), file:
                while lines := file.read(MB) + file.readline():
                    yield lines

    def _may_be_in(self, data: bytes) -> bool:
        """A quick test that spares decoding most JSON. It is also true where an escape could be hiding the text."""
        text = data.decode(errors="replace")
        return self._text in text.casefold() or bool(_ESCAPED_OR_NOT_UTF8.search(text))

    def _is_in_lines(self, lines: bytes) -> bool:
        return self._may_be_in(lines) and any(map(self._is_in_line, filter(self._may_be_in, lines.split(b"\n"))))

    def _is_in_line(self, line: bytes) -> bool:
        for json in (line, line.partition(b" ")[2]):  # A line of a nested loop's log begins with an index.
            with suppress(DecodeError):
                return self._is_in(decode(json))
        return self._text in line.decode(errors="replace").casefold()

    def _is_in(self, value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(self._is_in, value.values() if isinstance(value, dict) else value))
        if value is None or isinstance(value, bool):
            return False
        return self._text in (value.casefold() if isinstance(value, str) else encode(value).decode())


def _users_values(stored: Any) -> Iterator[Any]:
    """The parts of one of the store's own JSON files that may have come from the user's data."""
    if isinstance(stored, list):
        for member in stored:
            yield from _users_values(member)
    elif isinstance(stored, dict):
        for name, member in stored.items():
            if name in _USERS_VALUES:
                yield member.get("value") if name == "watermark" and isinstance(member, dict) else member
            elif name not in _OWN_VALUES:
                yield from _users_values(member)
