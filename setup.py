"""Puts the manual into the wheel, since error messages name its pages. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithManual(build_py):
    def run(self):
        super().run()
        self.mkpath(folder := str(Path(self.build_lib, "airflow_batch", "docs")))
        for page in Path("docs").glob("*.md"):
            self.copy_file(str(page), folder)


setup(cmdclass={"build_py": BuildWithManual})
