"""Keeps a test's writes away from real files."""

import glob
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from airflow_batch.cli.testing.stages import changed_paths, file_fields
from airflow_batch.expressions import Tree
from airflow_batch.formats.paths import is_url
from airflow_batch.pipeline import Stage

_READ_AND_CHANGED = ("sqlite", "from", "to")
"""The fields whose file, if there is one, must be copied before the stage gets to it."""


class ScratchFiles:
    """A mirror of the file system, into which a file is copied when a stage is about to change it."""

    def __init__(self, scratch: Path, refusal: Callable[[str], Exception]) -> None:
        self._scratch, self._mirror, self._refusal = scratch, scratch / "files", refusal
        self._claimed: set[Path] = set()
        """The real files for which the mirror answers, also by having none after a move."""

    def redirected(self, stage: Stage, folder: Path) -> dict[str, Tree]:
        """The fields of a stage that name files, with paths that lead into the mirror."""
        globs = file_fields(stage)

        def place(key: str, path: str) -> str:
            if is_url(path := path.removeprefix("file://")):
                raise self._refusal(f"Stage {stage.id!r} reaches another system for {path}, and has no mock.")
            start = glob.escape(str(folder)) if globs[key] else folder
            real = Path(os.path.normpath(Path(start, Path(path).expanduser())))
            if real.is_relative_to(self._scratch):
                return path
            if globs[key]:
                return self._to_read(real) or path
            self._claim(real, copies=key in _READ_AND_CHANGED)
            return f"{self.mirrored(real)}{'/' * path.endswith('/')}"

        return changed_paths(stage, place)

    def mirrored(self, real: Path) -> Path:
        return self._mirror / real.relative_to(real.anchor)

    def _to_read(self, pattern: Path) -> str | None:
        """The pattern within the mirror, if the test has written or moved a file that it matches."""
        matches = [Path(each) for each in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
        if self._claimed.isdisjoint(matches) and not glob.glob(str(self.mirrored(pattern)), recursive=True):  # noqa: PTH207
            return None
        for real in matches:
            self._claim(real, copies=True)
        return str(self.mirrored(pattern))

    def _claim(self, real: Path, *, copies: bool) -> None:
        if real not in self._claimed and copies:
            for file in filter(Path.is_file, (real, Path(f"{real}-wal"))):  # SQLite's newest rows may be beside it.
                self.mirrored(file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self.mirrored(file))
        self._claimed.add(real)
