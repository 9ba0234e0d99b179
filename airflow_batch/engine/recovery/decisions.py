"""The one place that decides whether something stored is still good: a stage's work in a run, or state between runs.

`decide` is a pure function of two descriptions. Its callers gather the facts and carry the decision out, and its
reasons are the sentences that the log, the Batch tab and `try` show. The rules' numbers are those of docs/memory.md.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, Self, overload

from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.errors import BatchError


class RefusedError(BatchError):
    """Going on could repeat or lose work, or put older data over newer, so nothing was run."""


class Action(Enum):
    KEEP = "keep"
    """What is stored stands, and nothing is left to do."""
    REOPEN = "reopen"
    """What is stored stands, and its unfinished records run."""
    MATCH = "match"
    """The records are matched anew with what is stored, whose successes stay."""
    START_OVER = "start over"
    """Everything runs again."""
    REFUSE = "refuse"


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    reads_afresh: bool = False
    """Whether the failed records are first read again from their database or API."""

    @property
    def stands(self) -> bool:
        return self.action in (Action.KEEP, Action.REOPEN)

    @property
    def refusal(self) -> str | None:
        return f"{self.reason} (See the rules for state in docs/memory.md.)" if self.action is Action.REFUSE else None

    def unless_refused(self) -> Self:
        if self.action is Action.REFUSE:
            raise RefusedError(self.refusal)
        return self


@dataclass(frozen=True)
class StoredWork:
    """What a run has stored of one stage."""

    fingerprint: str
    """Stands for all that the work depended on."""
    body: str = ""
    """Of a loop: the same for what it makes of one item."""
    layout: object = None
    """Of a loop: the settings that its plan was made for."""
    has_effects: bool = False
    is_unfinished: bool = False
    has_earlier_failures: bool = False
    """Whether records have failed before this redrive, which has not begun on them yet."""
    is_overtaken: bool = False
    """Whether another run has used the loop's ledger since."""


@dataclass(frozen=True)
class WantedWork:
    """The same stage as it is now."""

    name: str
    """Such as "Loop 'each'"."""
    fingerprint: str | None
    """None if the stage is no longer in the file."""
    body: str = ""
    layout: object = None
    has_effects: bool = False
    is_repeatable: bool = True
    """Whether doing a record again is quick and gives the same result, so that matching it would gain nothing."""
    sets_variables: bool = False
    has_other_items: bool = False
    can_read_afresh: bool = False
    newer_run: str | None = None
    """The id of a newer run that has used the same state, which makes this run old."""
    can_tell_newer: bool = False
    """Whether the stage is safe from that run: it can tell records by their key, or has just read them afresh."""


@dataclass(frozen=True)
class StoredState:
    """A watermark or a loop's memory, as earlier runs have left it."""

    owner: Owner | None
    key: str | None = None
    loop: str | None = None
    is_empty: bool = False
    """It holds no success, so no record would be skipped."""
    owes_removals: bool = False
    """It knows keys that may be at its destination, and must be removed from there if they vanish."""


@dataclass(frozen=True)
class WantedState:
    """What a run needs that state to be."""

    name: str
    """Such as "the watermark"."""
    owner: Owner
    setting: Literal["remember", "watermark"]
    key: str | None = None
    loop: str | None = None
    file: str = "FILE"
    on_edit: Literal["keep", "redo"] | None = None
    on_other_values: Literal["keep", "redo"] | None = None
    """The answer to another input or Variable."""
    newer_run: str | None = None


@overload
def decide(stored: StoredWork | None, now: WantedWork) -> Decision: ...
@overload
def decide(stored: StoredState, now: WantedState) -> Decision: ...
def decide(stored: StoredWork | StoredState | None, now: WantedWork | WantedState) -> Decision:
    if isinstance(now, WantedState):
        assert isinstance(stored, StoredState)
        return _about_state(stored, now)
    assert not isinstance(stored, StoredState)
    decision = _about_work(stored, now) if stored else Decision(Action.START_OVER, f"{now.name} has not run yet.")
    if decision.action is not Action.KEEP and now.has_effects and now.newer_run and not now.can_tell_newer:
        return Decision(
            Action.REFUSE,
            f"{now.name} could put older data over newer: run {now.newer_run!r} is newer than this one and has "
            "worked on the same records, and the stage has no `key` in common with it to tell them apart. Leave this "
            "work to the next run. A restart may do it too, if it reads its rows anew from a database or an API.",
        )
    return decision


def keeps_successes(stored: StoredWork, now: WantedWork) -> bool:
    """Rule 5. Effects are never repeated. Other work is done again only for an edit, or to count variables anew."""
    if stored.has_effects and now.has_effects:
        return True
    if now.newer_run and not now.has_effects:
        return False  # The stages after it would be handed records that the newer run has replaced.
    return stored.body == now.body and not (now.is_repeatable or now.sets_variables)


def _about_work(stored: StoredWork, now: WantedWork) -> Decision:
    if now.fingerprint is None:
        return Decision(
            Action.REFUSE,
            f"{now.name} has had effects in this run and is no longer in the file. Under another id it would repeat "
            "them. Give it its id back, or start the whole run afresh.",
        )
    keeps, is_edited = keeps_successes(stored, now), stored.fingerprint != now.fingerprint

    def anew(cause: str, *, reads_afresh: bool = False) -> Decision:
        action, what = (Action.MATCH, "keeps what has succeeded") if keeps else (Action.START_OVER, "runs again")
        return Decision(action, f"{now.name} {what}, as {cause}.", reads_afresh)

    if now.has_other_items:
        return anew("its records have changed")
    if stored.has_earlier_failures and now.can_read_afresh:
        return anew("it reads its failed records afresh", reads_afresh=True)
    if stored.is_overtaken and (stored.is_unfinished or (now.newer_run and not keeps)):
        return anew("another run has worked on its records since")
    if is_edited and not (keeps and stored.layout == now.layout):
        return anew("it has been edited, or something that it reads has changed")
    if stored.has_earlier_failures and now.sets_variables and not keeps:
        return anew("its failed records cannot take their turn at its variables afterwards")
    if stored.is_unfinished:
        return Decision(Action.REOPEN, f"{now.name} goes on with what it has not done.")
    return Decision(Action.KEEP, f"{now.name} is up to date.")


def _about_state(stored: StoredState, now: WantedState) -> Decision:
    """Rule 2: state belongs to what made it."""
    forget = f"airflow-batch forget {now.file} --stage {stored.loop}"
    if stored.loop not in (None, now.loop) and not stored.is_empty:
        return Decision(
            Action.REFUSE,
            f"Loop {now.loop!r} has no memory yet, and {stored.loop!r} has one but is no longer in the file. If that "
            f"was this loop's id, all its records would run again. Give it that id back, or drop that memory: {forget}",
        )
    if stored.key not in (None, now.key):
        if stored.is_empty:
            return Decision(Action.START_OVER, f"The key has changed, so {now.name} starts empty.")
        return Decision(
            Action.REFUSE,
            f"Loop {now.loop!r} remembers its records by the key {stored.key}, so with another key all would run "
            f"again. Give it that key back, or drop its memory: {forget}",
        )
    values, stages = (stored.owner or Owner()).differences(now.owner)
    if stored.is_empty:  # An edit is then most often a fix, but another value may name another destination.
        values, stages = values if stored.owes_removals else [], []
    if not (values or stages):
        return Decision(Action.KEEP, f"This run goes on from {now.name}.")
    differences = [*values, *(f"the stage {each!r}" for each in stages)]
    lead = f"This run differs in {', '.join(differences)} from the one that last used {now.name}"
    answers = {now.on_other_values if values else "keep", now.on_edit if stages else "keep"}
    if None not in answers:
        if "redo" in answers and now.newer_run:
            return Decision(Action.REFUSE, f"{lead}, and may not redo it, as run {now.newer_run!r} is newer.")
        if "redo" in answers:
            return Decision(Action.MATCH, f"{lead}, so every record runs again.")
        return Decision(Action.KEEP, f"{lead}, which still counts.")
    advice = []
    if values and not now.on_other_values:
        template = "/".join(f"{{{{ {name} }}}}" for name in values)
        advice += [f'Set {now.setting}.scope to "{template}" to keep one for each value, or to "all" to share one.']
    if now.setting == "remember":
        advice += [
            'With remember.on_change set to "keep", what is remembered still counts; with "redo", all runs again.'
        ]
    return Decision(Action.REFUSE, " ".join([f"{lead}, so going on from it could skip records.", *advice]))
