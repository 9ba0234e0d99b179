"""The mistakes against the rules for state that show in the file alone (see docs/memory.md)."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from airflow_batch.expressions import references
from airflow_batch.pipeline.data_flow import derives_from_watermark, own_trees, queues_of, sources_of
from airflow_batch.pipeline.model import Pipeline, Stage
from airflow_batch.pipeline.problems import Problems

_Mistake = tuple[Stage, str, str, str]
"""The stage, the key of its config, what is wrong, and what to do."""


def check_state_rules(pipeline: Pipeline, problems: Problems) -> None:
    places = {spec.id: place for place, spec in enumerate(pipeline.spec.stages)}
    for outer in pipeline.stages.values():
        for stage, key, message, advice in (*_partial_lists(pipeline, outer), *_shared_keys(outer)):
            if stage.id in places:
                problems.add(("stages", places[stage.id], "config", key), message, advice)
            else:  # It comes from an included file.
                problems.add((), f"Stage {stage.id!r}: {message}", advice)


def _partial_lists(pipeline: Pipeline, stage: Stage) -> Iterator[_Mistake]:
    """Rule 4: what removes all that a list lacks must not be given a list that is only a part."""
    for key, setting in stage.component.whole_lists(stage.spec.config).items():
        lead, otherwise = (
            f"`{setting}` removes all that this list lacks, but",
            "or set max_removed_percent to 100 (see docs/memory.md).",
        )
        if pipeline.spec.watermark and derives_from_watermark(pipeline, stage.trees[key]):
            message = f"{lead} the list derives from run.watermark, and so holds only what is new."
            yield stage, key, message, f"Read the whole source without the watermark, {otherwise}"
        for queue in queues_of(pipeline, stage.trees[key]):
            message = f"{lead} the list derives from the messages of {queue.id!r}, and so holds only one batch."
            yield stage, key, message, f"Add to what is there instead (see docs/queues.md), {otherwise}"
        sources = sources_of(pipeline, [stage.trees[key]])
        trees = [
            stage.trees[key],
            *(x for source in sources for each in source.family() for x in own_trees(each).values()),
        ]
        read = {path[:3] for tree in trees for path in references(tree)}
        for loop in (each for each in sources if read & {("stages", each.id), ("stages", each.id, "output")}):
            remember = loop.written("remember") if loop.remembers else None
            if remember and not (isinstance(remember, dict) and remember.get("results")):
                message = f"{lead} the output of loop {loop.id!r} lacks the records that it remembers."
                yield stage, key, message, f"Set that loop's remember.results to true, {otherwise}"


def _shared_keys(outer: Stage) -> Iterator[_Mistake]:
    """Rule 5: a service takes a second call with one Idempotency-Key for a repeat of the first, and ignores it."""
    for loop in outer.family():
        senders: dict[tuple[str, str], str] = {}
        for stage in loop.loop_stages:
            is_conditional = stage.when is not None or stage.spec.accept == "only_failures"
            if stage.spec.component.replace("-", "_") != "http_request" or is_conditional:
                continue
            config = stage.spec.config
            headers = headers if isinstance(headers := config.get("headers"), dict) else {}
            for value in (value for name, value in headers.items() if name.lower() == "idempotency-key" and value):
                call = _service(config), "".join(str(value).split())
                if (first := senders.setdefault(call, stage.id)) != stage.id:
                    message = f"Stage {first!r} sends the same Idempotency-Key to the same service."
                    advice = f'Tell them apart, as in "{value}-{stage.id}". See docs/recovery.md#effects.'
                    yield stage, "headers", message, advice


def _service(config: dict[str, object]) -> str:
    """The connection, or else the start of the URL as it is written, which may be a template."""
    url = "".join(str(config.get("url", "")).split())
    try:
        return str(config.get("conn_id") or urlsplit(url).netloc or url.partition("/")[0])
    except ValueError:
        return url
