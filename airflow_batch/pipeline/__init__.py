"""Reads pipeline files and run inputs, and finds every mistake in them before anything runs."""

from airflow_batch.pipeline.discovery import find_pipelines
from airflow_batch.pipeline.inputs import parse_setting, read_json, resolve_input
from airflow_batch.pipeline.json_schema import pipeline_schema
from airflow_batch.pipeline.loading import (
    build_pipeline,
    load_pipeline,
    parse_pipeline,
    pipeline_name,
    rebuild_pipeline,
)
from airflow_batch.pipeline.model import Pipeline, Stage
from airflow_batch.pipeline.problems import InvalidInputError, InvalidPipelineError, Problem

__all__ = [
    "InvalidInputError",
    "InvalidPipelineError",
    "Pipeline",
    "Problem",
    "Stage",
    "build_pipeline",
    "find_pipelines",
    "load_pipeline",
    "parse_pipeline",
    "parse_setting",
    "pipeline_name",
    "pipeline_schema",
    "read_json",
    "rebuild_pipeline",
    "resolve_input",
]
