import os
import shutil
import tempfile

# Before anything imports Airflow: no test may read the developer's own Airflow, or write to it.
for _name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[_name]
HOME = os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-batch-tests-")
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "false"

pytest_plugins = ["tests.support.s3", "tests.support.sftp"]


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)
