"""Which keys go together, and where."""

import re
from collections import Counter
from collections.abc import Iterator

from airflow_batch.components.builtin.foreach import FAILURE_LIMITS
from airflow_batch.components.builtin.include import Include
from airflow_batch.durations import seconds
from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline.error_names import misspelt_errors
from airflow_batch.pipeline.nodes import StageNode
from airflow_batch.pipeline.references import context_names
from airflow_batch.pipeline.spec import Budget
from airflow_batch.schemas import Location

Violation = tuple[Location, str, str]
"""Where in the stage, what is wrong, and what to do."""

_PUT_IN_LOOP = "List this stage in the loop_stages of a foreach."


def violations(stage: StageNode) -> Iterator[Violation]:
    yield from _own_keys(stage)
    if stage.is_loop:
        yield from _loop(stage)
    if stage.loop:
        yield from _in_loop(stage, stage.loop)
    elif not stage.loop_unknown:
        yield from _outside_loops(stage)
    if stage.model and not (stage.invalid_config or stage.loop_unknown or "bulk" in stage.invalid):
        for key, message in stage.model.problems(stage.spec.config, stage.placement):
            yield ("config", *filter(None, key.split("."))), message, ""


def calls_per_second(rate_limit: str) -> float | None:
    """The rate that text such as "10/s" or "100/15m" states, or None if it states none."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*/\s*(\d*)\s*(ms|s|m|h|d)\s*", rate_limit)):
        return None
    calls, period = float(match[1]), seconds(f"{match[2] or 1}{match[3]}")
    return calls / period if calls and period else None


def _own_keys(stage: StageNode) -> Iterator[Violation]:
    spec = stage.spec
    if spec.rate is not None and calls_per_second(spec.rate) is None:
        yield ("rate_limit",), f"{spec.rate!r} is not a rate.", 'Write it like "10/s", "600/m" or "100/15m".'
    if spec.timeout == 0:
        yield ("timeout",), "No call can end within a timeout of 0.", "For no limit, leave it out."
    for key in ("retry", "timeout", "effects", "budget") if stage.is_loop else ():
        if getattr(spec, key) is not None:
            yield (key,), f"`{key}` applies to calls, and a loop makes none itself.", "Move it to the loop's stages."
    for key in ("retry", "timeout", "effects", "rate_limit", "budget") if stage.model is Include else ():
        if getattr(spec, key) is not None:
            yield (key,), f"`{key}` applies to calls, and an include makes none itself.", "Move it into that file."
    if spec.budget is not None and stage.loop and _only_steers(stage):
        yield ("budget",), f"`budget` applies to calls, and this {stage.kind} stage makes none.", "Remove budget."
    if isinstance(spec.budget, Budget) and spec.budget.cost is None and spec.budget.limit % 1:
        yield ("budget", "limit"), "Without a `cost`, this is a number of calls.", "Give a whole number, or a cost."
    if spec.into == "":
        yield ("into",), "`into` needs the name of a key.", ""
    if spec.retry and spec.retry.on and stage.model and not stage.invalid_config:
        runs_user_code = stage.model.traits(spec.config).runs_user_code
        for place, suggestion in misspelt_errors(spec.retry.on, runs_user_code=runs_user_code):
            yield ("retry", "on", place), f"No error is called {spec.retry.on[place]!r}.", suggestion
    if spec.bulk is None:
        return
    if stage.loop and stage.model and not stage.model.takes_bulk:
        yield ("bulk",), f"This {stage.kind} stage takes one record at a time.", "Remove bulk."
    if spec.bulk.size is None and spec.bulk.max_bytes is None:
        yield ("bulk",), "A group needs a limit.", "Give size, max_bytes or both."
    if spec.bulk.error is not None and spec.bulk.results is None and spec.into is None:
        yield ("bulk", "error"), "`error` looks at each of the `results`, and there are none.", "Give results too."


def _outside_loops(stage: StageNode) -> Iterator[Violation]:
    advice = "Move it to one of this loop's loop_stages." if stage.is_loop else _PUT_IN_LOOP
    if isinstance(stage.spec.rate_limit, str) or (stage.spec.rate_limit and stage.is_loop):
        shared = "" if stage.is_loop else ' Or share a rate: {"rate": "20/s", "shared": NAME}.'
        message = "This `rate_limit` is only for a loop's stages."
        yield ("rate_limit",), message, f"{advice}{shared} See docs/guards.md#rates."
    for key in ("accept", "bulk", "into", "budget"):
        if getattr(stage.spec, key) != ("no_failures" if key == "accept" else None):
            yield (key,), f"`{key}` is only for a loop's stages.", advice
    if stage.model and stage.model.allowed == "in_loops":
        yield ("component",), f"A {stage.kind} stage can only be in a loop.", _PUT_IN_LOOP


def _in_loop(stage: StageNode, loop: StageNode) -> Iterator[Violation]:
    if stage.spec.airflow:
        yield ("airflow",), "A loop's stage has no task of its own.", f"Move this to {stage.outwards()[-1].id!r}."
    if stage.model and stage.model.allowed == "outside_loops":
        advice = f"Run it before the loop, or after it on stages.{loop.id}.output."
        yield ("component",), f"This {stage.kind} stage cannot be in a loop.", advice
    if stage.spec.accept != "no_failures" and not _states_limit(loop):
        message = f"This stage takes failed records, but the loop {loop.id!r} stops at its first failure."
        yield ("accept",), message, "Give the loop max_failed_records (-1 is no limit) or max_failed_percent."
    if stage.completes and stage.spec.bulk:
        yield ("bulk",), "An on_complete stage runs once, right after its loop.", "Remove bulk."
    if stage.spec.into is not None and (stage.completes or _only_steers(stage)):
        yield ("into",), "This stage has no output to add to the record.", "Remove into."
    if stage.model and (field := stage.model.variable_field) and field not in stage.invalid_config:
        yield from _assignment(stage, loop, field)


def _only_steers(stage: StageNode) -> bool:
    """Whether the stage lets records pass or sets a variable, and has no output of its own."""
    is_gate = stage.kind == "filter" and "items" not in stage.spec.config
    return bool(is_gate or (stage.model and stage.model.variable_field))


def _assignment(stage: StageNode, loop: StageNode, field: str) -> Iterator[Violation]:
    at, name, variables = ("config", field), stage.spec.config[field], loop.setting("variables")
    if name not in variables and "variables" not in loop.invalid_config:
        suggestion = did_you_mean(name, variables) or "Give it a first value in the loop's `variables`."
        yield at, f"The loop {loop.id!r} has no variable {name!r}.", suggestion
    if loop.setting("parallel"):
        message = f"The variable {name!r} cannot be set in a parallel loop, whose records have no order."
        yield at, message, f"Make {loop.id!r} sequential, or use an aggregate stage after it."
    body = loop.body()
    bulk = next((later for later in body[body.index(stage) :] if later.spec.bulk and later is not stage), None)
    if bulk and _tolerates_failures(loop):
        message = f"If a record failed in the bulk stage {bulk.id!r}, later ones would already have seen its {name!r}."
        yield at, message, f"Set the variable after {bulk.id!r}. See docs/format.md."


def _loop(loop: StageNode) -> Iterator[Violation]:
    if loop.setting("loop_stages") == []:
        yield ("config", "loop_stages"), "A loop needs at least one stage.", ""
    for name, count in Counter(context_names(loop)).items():
        if count > 1:
            key = next(key for key in ("variables", "index_variable", "item_variable") if _names(loop, key, name))
            yield ("config", key), f"context.{name} would have two meanings in this loop.", "Rename one."
    if loop.setting("break_on_error") is False and loop.setting("max_failed_records") not in (None, -1):
        yield ("config", "break_on_error"), "False means no limit, but max_failed_records sets one.", "Remove one."


def _names(loop: StageNode, key: str, name: str) -> bool:
    written = loop.spec.config.get(key)
    return name in written if isinstance(written, dict) else name == written


def _states_limit(loop: StageNode) -> bool:
    is_in_doubt = bool(loop.invalid_config & FAILURE_LIMITS)
    return _tolerates_failures(loop) or loop.setting("max_failed_records") == 0 or is_in_doubt


def _tolerates_failures(loop: StageNode) -> bool:
    """A limit that is a template may turn out to."""
    limited = loop.setting("max_failed_records") or loop.setting("max_failed_percent")
    return bool(limited) or loop.setting("break_on_error") is not True
