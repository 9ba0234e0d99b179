"""A range's checkpoints.

Each try of a range has a folder of its own. It adopts its predecessor's commits once, as its entry 0, and adds its
own after that, data first. Readers look at the latest try alone, so whatever an earlier one still writes is ignored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from airflow_batch.engine.error_groups import ErrorGroup, merged
from airflow_batch.engine.state.plans import Plan
from airflow_batch.engine.state.tries import next_name
from airflow_batch.errors import StoreError
from airflow_batch.lists.stored import Segment
from airflow_batch.stats import Counts
from airflow_batch.store import Store
from airflow_batch.values import encode


class SupersededError(StoreError):
    """Another try has taken over this range. That ends this try, and says nothing of the stage."""


class Commit(Struct, omit_defaults=True):
    """The outcomes of the records from `start` to `stop`. A reader counts them from the start of its range."""

    start: int
    stop: int
    counts: Counts
    at: float
    since: float | None = None
    """When the work on its records began."""
    output: Segment | None = None
    failures: Segment | None = None
    errors: list[ErrorGroup] = []
    marks: str | None = None
    """The key of a file with a byte for each record, unless they all succeeded."""
    ahead: Segment | None = None
    """`[index, mark, value]` of records past `stop` that had finished while a slow one held up the order."""
    ahead_stop: int = 0
    variables: dict[str, Any] | None = None
    turn: int = 0
    """Orders `variables` in time, as a redrive goes back to earlier ranges."""
    inner_failures: int = 0
    """Tolerated failures within its records that no redrive can run again, such as a nested reader's."""
    partial: int = 0
    """How many of its successes are `PARTIAL`."""
    nested: Segment | None = None
    """The failures within its records. Each has the outer record's `index`, and also `loop` and `inner` indexes."""
    nested_errors: list[ErrorGroup] = []
    reached: str | None = None
    """If records were filtered: the key of a file with a byte for each, the place of its last stage, from 1."""
    touched: str | None = None
    """The key of a file with a byte for each record: 1 if it reached a stage with effects. If None, any may have."""
    stage_ids: list[str] = []
    """The stages that `reached` counts. An edit may change them while the plan stays."""
    route: list[str] | None = None
    """The stages that a success has passed through, or has been passed over by."""
    conditional: list[str] = []
    """Those of them that have a `when`."""
    whens: str | None = None
    """The key of a file with the `RecordBlock.whens` of each of those in turn."""
    locations: list[tuple[str, str, str, str]] = []
    """The stage, type and message of errors that the user's code has raised, each with its file and line."""
    bookmark: tuple[int, int] | None = None
    """A reader's next piece and chunk."""
    piece_ends: dict[int, Counts] = {}
    """A reader's pieces that ended in this commit, each with the range's counts at its end."""
    findings: dict[int, dict[str, Any]] = {}
    """A reader's `Chunk.findings`, by piece."""
    ends_range: bool = False
    """No record of the range is left to run."""

    def __post_init__(self) -> None:
        # Many small files mostly have the same findings, which are then held once.
        alike: dict[bytes, dict[str, Any]] = {}
        self.findings = {piece: alike.setdefault(encode(found), found) for piece, found in self.findings.items()}

    @property
    def has_gaps(self) -> bool:
        """It only reports what earlier generations did beyond the place where this one stopped."""
        return self.counts.done < self.stop - self.start

    def files(self) -> Iterator[tuple[str, int]]:
        for segment in filter(None, (self.output, self.failures, self.ahead, self.nested)):
            yield from segment.files()
        yield from ((key, self.stop - self.start) for key in (self.marks, self.reached, self.touched) if key)
        if self.whens:
            yield self.whens, (self.stop - self.start) * len(self.conditional)


class RangeState(Struct, omit_defaults=True):
    generation: int = 0
    commits: list[Commit] = []
    """Consecutive, from the start of the range."""
    earlier: list[list[Commit]] = []
    """The commits of each earlier generation, whose successes this one keeps."""
    doubts: list[tuple[int, int]] = []
    """The spans of records that earlier tries may have begun, and have not committed."""

    @property
    def counts(self) -> Counts:
        return sum((commit.counts for commit in self.commits), Counts())

    @property
    def errors(self) -> list[ErrorGroup]:
        return merged(group for commit in self.commits for group in commit.errors)

    @property
    def partial(self) -> int:
        return sum(commit.partial for commit in self.commits)

    def is_redriven_in(self, generation: int) -> bool:
        """Whether it has failures from before this generation, which are to run again."""
        return self.generation < generation and bool(self.counts.failed or self.partial)

    @property
    def is_done(self) -> bool:
        return bool(self.commits) and self.commits[-1].ends_range

    @property
    def layers(self) -> list[list[Commit]]:
        return [*self.earlier, self.commits]

    def all_commits(self) -> Iterator[Commit]:
        return (commit for layer in self.layers for commit in layer)


def _range_folder(plan: Plan, number: int) -> str:
    return f"{plan.folder}/ranges/{number}"


def has_been_tried(store: Store, plan: Plan, number: int) -> bool:
    return bool(store.names(_range_folder(plan, number)))


def read_range(store: Store, plan: Plan, number: int) -> RangeState:
    return _latest_try(store, _range_folder(plan, number))[1]


def read_ranges(store: Store, plan: Plan) -> list[RangeState]:
    return [read_range(store, plan, number) for number in range(len(plan.ranges))]


def doubts_of(store: Store, plan: Plan, number: int) -> list[tuple[int, int]]:
    """The spans of a range's records whose end is unknown. A try that was killed may have begun any it had left."""
    name, state = _latest_try(store, folder := _range_folder(plan, number))
    if name is None or state.is_done:
        return state.doubts
    if (begun := store.load(f"{folder}/{name}/stopped.json", list[int])) is not None:
        return [*state.doubts, *((index, index + 1) for index in begun)]
    bounds = plan.ranges[number]
    return [
        *state.doubts,
        (max([bounds.start, *(each.stop for each in state.commits if not each.has_gaps)]), bounds.stop),
    ]


def _latest_try(store: Store, folder: str) -> tuple[str | None, RangeState]:
    for name in reversed(store.names(folder)):
        if entries := store.names(commits := f"{folder}/{name}/commits"):
            state = store.require(_entry(commits, 0), RangeState)
            number, own = int(entries[-1].removesuffix(".json")), list[Commit]()
            while number:
                own[:0] = store.require(_entry(commits, number), list[Commit])
                number -= _span(number)
            state.commits += own
            return name, state
    return None, RangeState()


def _entry(folder: str, number: int) -> str:
    return f"{folder}/{number:08d}.json"


def _span(number: int) -> int:
    """How many commits entry `number` repeats. As in a Fenwick tree, a day's commits then take 17 reads, not 86,400."""
    return number & -number


@dataclass
class Journal:
    """One try's commits."""

    store: Store
    state: RangeState
    name: str
    durable: bool
    _folder: str
    _adopted: int

    @classmethod
    def begin(cls, store: Store, plan: Plan, number: int, state: RangeState, *, durable: bool) -> "Journal":
        folder = _range_folder(plan, number)
        journal = cls(store, state, next_name(store, folder), durable, folder, len(state.commits))
        store.save(_entry(f"{folder}/{journal.name}/commits", 0), state, durable=durable)
        return journal

    @property
    def data_folder(self) -> str:
        return f"{self._folder}/{self.name}/data"

    def check_is_latest(self) -> None:
        if self.store.names(self._folder)[-1:] != [self.name]:
            raise SupersededError("A later try has taken over this range, so this one stops.")

    def note_stop(self, begun: list[int]) -> None:
        """Says that this try has stopped short of the end, and has `begun` only these records beyond its commits."""
        self.store.save(f"{self._folder}/{self.name}/stopped.json", begun)

    def append(self, commit: Commit) -> None:
        commits = self.state.commits
        number = len(commits) + 1 - self._adopted
        repeated = [*commits[len(commits) + 1 - _span(number) :], commit]
        self.store.save(_entry(f"{self._folder}/{self.name}/commits", number), repeated, durable=self.durable)
        commits.append(commit)


def intact(store: Store, plan: Plan, number: int) -> RangeState:
    """The range's state, up to the first commit whose data a power cut kept from the disk."""
    state = read_range(store, plan, number)
    sizes = store.sizes(_range_folder(plan, number)) if state.commits else {}
    for position, commit in enumerate(state.commits):
        if any(sizes.get(key) != size for key, size in commit.files()):
            del state.commits[position:]
    return state


def sweep(store: Store, plan: Plan, number: int) -> None:
    """Removes what abandoned tries wrote and no later one adopted."""
    if len(store.names(folder := _range_folder(plan, number))) > 1:
        latest, state = _latest_try(store, folder)
        needed = {key for commit in state.all_commits() for key, _ in commit.files()}
        for key in store.sizes(folder):
            if key not in needed and key < f"{folder}/{latest}":
                store.delete(key)
