"""What Airflow is told about this package as a provider."""

from dataclasses import fields
from typing import Any

from airflow_batch.settings import SECTION, Settings


def get_provider_info() -> dict[str, Any]:
    options = {
        option.name: {
            "description": option.metadata["description"],
            "type": "integer" if option.type is int else "string",
            "default": str(option.default),
            "version_added": option.metadata["since"],
            "example": None,
        }
        for option in fields(Settings)
    }
    return {
        "package-name": "airflow-batch",
        "name": "Batch",
        "description": "Per-record batch processing, from a JSON file.",
        "config": {SECTION: {"description": "Settings of airflow-batch.", "options": options}},
    }
