from unittest.mock import ANY

import pytest

from airflow_batch.pipeline import pipeline_schema
from airflow_batch.pipeline.descriptions import descriptions
from airflow_batch.pipeline.json_schema import config_models
from airflow_batch.pipeline.shapes import fields_of
from airflow_batch.schemas import Schema
from tests.support.running import lay_out, run

MODELS = config_models()


def expected(value):
    if isinstance(value, dict):
        return {key: expected(member) for key, member in value.items()}
    if isinstance(value, list):
        return [expected(member) for member in value]
    return ANY if value == "<any>" else value


@pytest.mark.parametrize("name", MODELS)
def test_the_example_is_valid_and_the_config_is_described(name, tmp_path):
    pipeline, files = {"stages": MODELS[name].example["stages"]}, MODELS[name].example.get("files")
    assert name in [stage.component for stage in lay_out(pipeline, tmp_path, files).spec.stages]
    assert list(Schema(pipeline_schema()).violations(pipeline)) == []
    assert descriptions(MODELS[name]).keys() == fields_of(MODELS[name]).keys()


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if "result" in model.example])
def test_the_example_gives_its_result(name, tmp_path):
    example = MODELS[name].example
    result = run({"stages": example["stages"]}, tmp_path, example.get("input", {}), example.get("files"))
    assert result == expected(example["result"])
