"""Finds pipeline files, and the test files beside them."""

import os
from pathlib import Path

_EXTENSIONS = (".json", ".yaml", ".yml")
SUFFIXES = tuple(f".pipeline{extension}" for extension in _EXTENSIONS)
TEST_SUFFIXES = tuple(f".test{extension}" for extension in _EXTENSIONS)


def find_pipelines(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """The pipeline files below a folder, in name order. Hidden files and folders are skipped."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if name.endswith(suffixes) and not name.startswith(".")]
    return sorted(found)


def stem_of(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> str:
    """The NAME of NAME.pipeline.json, or of a file such as NAME.yaml."""
    return path.name.removesuffix(next((each for each in (*suffixes, *_EXTENSIONS) if path.name.endswith(each)), ""))
