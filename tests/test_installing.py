"""Managed services install every package under Airflow's official constraints."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CONSTRAINTS = sorted((ROOT.parent / "shared/public/airflow-constraints").glob("*.txt"))


@pytest.mark.parametrize("file", CONSTRAINTS, ids=lambda file: file.stem)
def test_every_bound_fits_airflows_pins(file):
    lines = [line.partition("==") for line in file.read_text().splitlines()]
    pins = {canonicalize_name(name): version for name, _, version in lines if version}
    needed = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["xlsx"])
    pinned = {each: pins[name] for each in needed if (name := canonicalize_name(each.name)) in pins}
    assert len(pinned) > 10
    assert {str(each): version for each, version in pinned.items() if version not in each.specifier} == {}


def test_the_command_tells_its_version():
    done = subprocess.run(
        [Path(sys.executable).with_name("airflow-batch"), "--version"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"airflow-batch {PROJECT['version']}\n")
