import pytest

from airflow_batch.pipeline import InvalidPipelineError
from tests.support.running import lay_out, loop, python, report, run, stage, transform


def test_each_kind_of_stage_adds_its_output_and_the_item_stays_as_it_was(tmp_path):
    inner = loop(transform("twice", "@ * 2"), id="inner", items="{{ record.value.parts }}")
    stages = [
        python("call", lambda record: record["n"] + 1, into="next"),
        stage("say", "logger", into="said"),
        transform("never", "1", into="never", when="record.value.n > 5"),
        python("group", lambda records: [each["next"] * 10 for each in records], into="n", bulk={"size": 2}),
        inner[0] | {"into": "parts"},
        stage("item", "json_transform", {"data": "{{ keys(context.item) }}"}, into="was"),
    ]

    result = run({"stages": [*loop(*stages), inner[1]]}, tmp_path, {"items": [{"n": n, "parts": [n]} for n in (1, 2)]})

    assert result == [
        {"n": n * 10 + 10, "parts": [n * 2], "next": n + 1, "said": None, "was": ["n", "parts"]} for n in (1, 2)
    ]


@pytest.mark.parametrize("keys", [{}, {"bulk": {"size": 5}}])
def test_a_record_that_is_no_object_fails_before_the_call(tmp_path, keys):
    calls = []
    send = python("send", lambda value: calls.append(value) or value, into="sent", **keys)

    run({"stages": loop(send, break_on_error=False)}, tmp_path, {"items": [7, {}]})

    assert calls == [[{}] if keys else {}]
    assert "must be an object" in report(tmp_path)["failures"][0]["message"]


@pytest.mark.parametrize(
    "stages", [[transform("t", "@", into="a")], loop(stage("f", "filter", {"condition": "item"}, into="a"))]
)
def test_it_is_refused_where_it_would_mean_nothing(tmp_path, stages):
    with pytest.raises(InvalidPipelineError, match=r"\.into: "):
        lay_out({"stages": stages}, tmp_path)
