"""The recipes of docs/recipes.md, day after day and side by side on one Airflow."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres
from tests.support.recipes import STORIES, Services, deploy

pytestmark = pytest.mark.slow

PER_STAGE = {"supplier-snapshot", "event-replay"}
"""The others run in one task each, which takes a fraction of the time."""


@pytest.fixture(scope="module")
def stories(airflow, tmp_path_factory):
    with HttpServer() as api, Postgres() as database, ThreadPoolExecutor(len(STORIES)) as threads:
        services = Services(api, database, tmp_path_factory.mktemp("recipes"))
        runs = deploy(airflow, services, {name: "per_stage" if name in PER_STAGE else "one" for name in STORIES})
        yield {name: threads.submit(story, runs[name], services) for name, story in STORIES.items()}


@pytest.mark.parametrize("name", STORIES)
def test_day_after_day(name, stories):
    stories[name].result()
