"""The trigger form: what Airflow is told of a pipeline's input, and what becomes of the conf that it sends."""

import pytest
from airflow.sdk import ParamsDict
from airflow.sdk.exceptions import ParamValidationError

from airflow_batch.operators.params import form_params, given_input
from airflow_batch.pipeline import InvalidInputError, build_pipeline, resolve_input
from tests.support.running import stage

DEFINITIONS = {
    "count": {"$ref": "#/$defs/a~1b"},
    "a/b": {"type": "integer", "minimum": 1, "maximum": 9},
    "word": {"type": "string"},
}


def pipeline(field, required=False, **keys):
    schema = {"properties": {"it": field}, "required": ["it"] if required else [], "$defs": DEFINITIONS}
    return build_pipeline({"input": schema, "stages": [stage("copy", "json_transform")], **keys}, "p.pipeline.json")


def param(field, required=False):
    return form_params(pipeline(field, required))["it"]


def submit(of, **filled):
    """The run's input. The form sends every field, and Airflow checks them against the params."""
    params = ParamsDict(form_params(of))
    conf = {name: params.get_param(name).value for name in params} | filled
    params.update(conf)
    return resolve_input(of, given_input(of, params.validate()))


def test_the_form_is_typed():
    name = param({"type": "string", "description": "Whose."}, required=True)
    size = param({"type": "number", "minimum": 1, "default": 3})

    assert (name.schema, name.description) == ({"type": "string"}, "Whose.")
    assert (size.schema, size.value) == ({"type": ["number", "null"], "minimum": 1}, 3)
    assert "number" in param({"type": "array"}).schema["items"]["type"]


@pytest.mark.parametrize(
    ("kind", "typed", "meant"),
    [("string", "007", "007"), ("integer", "71", 71), ("integer", 71, 71), ("object", '{"a": 1}', {"a": 1})],
)
@pytest.mark.parametrize("required", [False, True])
def test_a_secret_of_any_type_is_typed_unseen(kind, typed, meant, required):
    field = {"type": kind, "writeOnly": True}
    schema = param(field, required).schema

    assert schema["format"] == "password"
    assert "string" in (schema["type"], schema["type"][0])
    assert submit(pipeline(field, required), it=typed) == {"it": meant}


def test_a_mistyped_secret_is_refused_and_not_shown():
    with pytest.raises(InvalidInputError, match="it") as raised:
        submit(pipeline({"type": "integer", "writeOnly": True}), it="12x45")

    assert "12x45" not in str(raised.value)


@pytest.mark.parametrize("default", ["", "text", 0, ["a"], {"a": 1}, True])
@pytest.mark.parametrize("required", [False, True])
def test_a_field_with_a_default_may_be_emptied(default, required):
    kind = {str: "string", int: "integer", list: "array", dict: "object", bool: "boolean"}[type(default)]
    field = {"type": kind, "default": default}

    assert "null" in param(field, required).schema["type"], "or else the form demands a value"
    assert submit(pipeline(field, required), it=None) == {"it": default}


def test_an_untyped_list_is_edited_as_json_and_still_takes_anything():
    assert "number" in param({"default": [1, 2]}).schema["items"]["type"]
    assert submit(pipeline({"default": [1, 2]}), it="all") == {"it": "all"}


def test_the_run_fills_in_a_default_that_airflow_cannot_store():
    field = {"type": "object", "default": {"__classname__": "x"}}

    assert param(field).value is None
    assert submit(pipeline(field)) == {"it": {"__classname__": "x"}}


@pytest.mark.parametrize("required", [False, True])
def test_a_switch_that_is_left_off_is_false(required):
    assert submit(pipeline({"type": "boolean"}, required)) == {"it": False}
    assert submit(pipeline({"type": "boolean", "default": True}, required)) == {"it": True}
    assert ("null" in param({"type": "boolean"}, required).schema["type"]) != required, "the form marks it so"


@pytest.mark.parametrize(
    ("typed", "zone", "meant"),
    [
        ("14:30", "UTC", "14:30:00Z"),
        ("14:30:15", "Asia/Kolkata", "14:30:15+05:30"),
        ("14:30:00-03:00", "Asia/Tokyo", "14:30:00-03:00"),
    ],
)
def test_a_time_is_in_the_pipelines_zone_unless_it_names_one(typed, zone, meant):
    assert submit(pipeline({"type": "string", "format": "time"}, True, timezone=zone), it=typed) == {"it": meant}


@pytest.mark.parametrize("field", [{"$ref": "#/$defs/count"}, {"allOf": [{"$ref": "#/$defs/count"}]}])
def test_a_reference_gets_the_field_of_what_it_refers_to(field):
    assert param(field, required=True).schema == {"type": "integer", "minimum": 1, "maximum": 9}
    assert submit(pipeline(field), it=4) == {"it": 4}
    assert submit(pipeline(field)) == {}


@pytest.mark.parametrize("items", [{"type": "string"}, {"$ref": "#/$defs/word"}])
def test_enter_after_the_last_line_adds_no_item(items):
    assert submit(pipeline({"type": "array", "items": items}), it=["a", "", "b", "", ""]) == {"it": ["a", "", "b"]}


def test_a_list_that_is_edited_as_json_is_left_as_it_is():
    assert submit(pipeline({"type": "array", "items": {"type": ["string"]}}), it=["a", ""]) == {"it": ["a", ""]}


def test_an_optional_choice_has_a_name_for_none():
    field = {"type": "string", "enum": ["a", "b"], "values_display": {"a": "All"}}

    assert param(field).schema["values_display"] == {"null": "(none)", "a": "All"}
    assert submit(pipeline(field)) == {}


def test_an_integer_that_no_task_could_be_sent_is_refused_at_once():
    with pytest.raises(ParamValidationError, match="greater than the maximum"):
        submit(pipeline({"type": "integer"}), it=1e22)
