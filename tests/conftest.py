import logging
import os
import shutil
import signal
import tempfile
from dataclasses import replace

import pytest

# Before anything imports Airflow: no test may read the developer's own Airflow, or write to it.
for _name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[_name]
HOME = os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-batch-tests-")
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "false"

# A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.s3", "tests.support.sftp"]


@pytest.fixture(autouse=True)
def no_earlier_secrets():
    """A process keeps the secrets that it has met, and one test's must not reach the next."""
    factory = logging.getLogRecordFactory()
    yield
    from airflow_batch.engine import secret_inputs
    from airflow_batch.services import masking

    masking._concealed = masking._Concealed()
    secret_inputs._offered.clear()
    logging.setLogRecordFactory(factory)


@pytest.fixture
def limits(monkeypatch):
    """Changes some of the `Limits` that this test's stores pass on to the engine."""
    from airflow_batch.store import Store

    return lambda **changes: monkeypatch.setattr(Store, "limits", replace(Store.limits, **changes))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)
