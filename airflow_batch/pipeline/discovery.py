"""Finds pipeline files."""

import os
from pathlib import Path

SUFFIX = ".pipeline.json"


def find_pipelines(folder: Path) -> list[Path]:
    """The pipeline files below a folder, in name order. Hidden files and folders are skipped."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if name.endswith(SUFFIX) and not name.startswith(".")]
    return sorted(found)
