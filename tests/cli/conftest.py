from contextlib import closing

import pytest

from tests.support.running import CommandLine


@pytest.fixture
def cli(tmp_path):
    with closing(CommandLine(tmp_path)) as command_line:
        yield command_line
