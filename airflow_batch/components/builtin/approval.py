import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct
from pydantic import Field, field_validator

from airflow_batch.components.base import Component, Joined, StageContext, StageState, Traits
from airflow_batch.errors import BatchError
from airflow_batch.values import LazyList, preview, to_text

NO_APPROVAL_IN_ONE_TASK = (
    'With "tasks": "one", an approval has no task of its own in which to wait.',
    'Remove "tasks".',
)

_MAX_TEXT_BYTES = 60_000
"""On MySQL, Airflow cannot store much more."""
_MAX_LIST_CHARACTERS = 2_000
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


class NotApprovedError(BatchError):
    """An approval was rejected, or has not been given."""


class Answer(Struct):
    """What a person has said, or why nobody has."""

    question: str
    """A digest of what was asked, and of all the work that led to it."""
    by: str | None = None
    at: str | None = None
    refusal: str | None = None


def answer_key(state: StageState) -> str:
    return f"{state.folder}/answer.json"


def join_markdown(pieces: list[tuple[Any, bool]]) -> str:
    """Markdown in which each value stays text: it cannot make a link, an image or a line of its own."""
    return "".join(_escaped(piece) if is_value else piece for piece, is_value in pieces)


def _escaped(value: Any) -> str:
    if not isinstance(value, str | dict | list | LazyList):
        return to_text(value)
    text = value if isinstance(value, str) else preview(value, _MAX_LIST_CHARACTERS)
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))


class Approval(Component):
    """Waits until a person has approved, in Airflow's Required Actions. It holds no worker meanwhile.

    Its output is `{"by": ..., "at": ...}`. A rejection, or the stage's `timeout`, fails it.
    """

    subject: str = Field(min_length=1)
    """The question, in one line."""
    body: Annotated[str, Joined(join_markdown)] = ""
    """The details, in Markdown. The values in it stay text."""
    approvers: Annotated[list[str | int], Field(min_length=1)] | None = None
    """The ids of the users who may answer. Default: all whom Airflow lets answer this DAG's requests."""

    allowed: ClassVar[Literal["outside_loops"]] = "outside_loops"
    runner: ClassVar[str] = "airflow_batch.engine.stages.approval:ApprovalRunner"
    example: ClassVar[dict[str, Any]] = {
        "input": {"total": 40},
        "stages": [
            {
                "id": "review",
                "component": "approval",
                "when": "input.total > 1000",
                "timeout": "1d",
                "config": {"subject": "Pay {{input.total}} euros?", "approvers": ["treasurer"]},
            },
            {"id": "pay", "component": "json_transform", "depends_on": ["review"], "config": {"data": "paid"}},
        ],
        "result": "paid",
    }

    @field_validator("subject", "body")
    @classmethod
    def _fit_for_airflow(cls, text: str) -> str:
        if len(text.encode()) > _MAX_TEXT_BYTES:
            raise ValueError(f"may take {_MAX_TEXT_BYTES:,} bytes. Write long details to a file, and name that")
        return text.replace("\0", "")

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(effects=True, idempotent=True, waits=True)

    def run(self, context: StageContext) -> dict[str, Any]:
        answer = context.state.store.load(answer_key(context.state), Answer) if context.state else None
        if answer is None:
            raise NotApprovedError(
                f"Nobody has approved {preview(self.subject, 300)}. On the command line, give --approve "
                f"{context.stage_id}. In Airflow, clear the task {context.stage_id!r}, which then asks. "
                "See docs/approvals.md."
            )
        if answer.refusal:
            raise NotApprovedError(answer.refusal)
        return {"by": answer.by, "at": answer.at}
