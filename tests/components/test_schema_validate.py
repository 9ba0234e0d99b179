import socket

import pytest

from airflow_batch.components.base import StageContext
from airflow_batch.components.builtin.schema_validate import SchemaValidate, ValidationError
from airflow_batch.pipeline import build_pipeline
from airflow_batch.schemas import Schema, SchemaError
from tests.support.expressions import Blocks


def checker(schema):
    pipeline = build_pipeline(
        {"stages": [{"id": "v", "component": "schema_validate", "config": {"schema": schema}}]}, "p"
    )
    stage = pipeline.stages["v"]
    context = StageContext(
        "v", pipeline.folder, stage.placement, stage.spec.config, stage.trees, stage.argument, new_list=list
    )
    return SchemaValidate.bind(context).function


def complaints(schema, data):
    with pytest.raises(ValidationError) as caught:
        checker(schema)(data)
    return sorted(str(caught.value).split("; "))


def test_valid_data_is_the_output():
    data = {"id": 2**80, "text": "{{ 1 }}"}
    assert checker({"properties": {"id": {"type": "integer"}, "text": {"const": "{{ 1 }}"}}})(data) is data


def test_each_wrong_field_is_named():
    schema = {
        "required": ["id"],
        "additionalProperties": False,
        "properties": {"e-mail": {"format": "email"}, "lines": {"items": {"properties": {"n": {"minimum": 1}}}}},
    }
    assert complaints(schema, {"e-mail": "nobody", "lines": [{"n": 1}, {"n": 0}], "extra": 1}) == [
        '"e-mail": "nobody" is not a "email"',
        "extra: is not allowed",
        "id: is required",
        "lines[1].n: 0 is less than the minimum of 1",
    ]


def test_a_large_value_is_not_quoted_whole():
    assert len(*complaints({"type": "object"}, "x" * 10_000)) < 100


def test_a_stored_list_is_checked_as_a_stream():
    schema, good = {"type": "array", "items": {"type": "integer"}}, Blocks([1, 2, 3])
    assert checker(schema)(good) is good
    assert good._held is None
    assert complaints(schema, Blocks([1, 2, 3, None])) == ['[3]: null is not of type "integer"']
    assert complaints({"type": "object"}, Blocks([])) == ['[] is not of type "object"']


def test_rules_about_a_whole_stored_list_see_all_of_it():
    assert "non-unique" in complaints({"uniqueItems": True}, Blocks([1, 1], sizes=[1]))[0]
    nested = {"properties": {"rows": {"minItems": 2, "items": {"type": "integer"}}}}
    assert checker(nested)({"rows": Blocks([1, 2], sizes=[1])})
    assert complaints(nested, {"rows": Blocks([1, "x"], sizes=[1])}) == ['rows[1]: "x" is not of type "integer"']


def test_references_stay_within_the_schema(tmp_path):
    assert not Schema({"$ref": "#/$defs/id", "$defs": {"id": {"type": "integer"}}}).accepts("x")
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in ((tmp_path / "other.json").as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/other.json"):
            for keyword in ("$ref", "$schema"):
                with pytest.raises(SchemaError, match="nothing is fetched"):
                    Schema({keyword: address})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
