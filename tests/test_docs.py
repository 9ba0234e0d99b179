"""The manual's examples.

A block marked `file=NAME` is written to a folder that its page's `console` blocks then run in. Each line that they
show must appear in the output, with `...` for anything.
"""

import doctest
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_batch.pipeline import parse_pipeline
from tests.support.running import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", re.M | re.S)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def having(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if any(block[0] == language for block in blocks(page))], ids=lambda p: p.name
    )


@having("console")
def test_commands_print_what_is_shown(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "AIRFLOW_HOME": str(tmp_path / "home")}
    for language, name, text in blocks(page):
        if name:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M) if language == "console" else ():
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
            for line in shown.splitlines():
                pattern = re.escape(line).replace(re.escape("..."), ".*")
                assert re.search(f"^{pattern}$", done.stdout + done.stderr, re.M), (command, line, done)


@having("json")
def test_pipelines_are_valid_and_those_that_need_nothing_run(page, tmp_path):
    for name, text in re.findall(r"^With the file `(.+)`:\n\n```\w*\n((?s:.*?))^```", page.read_text(), re.M):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)  # An example may include it.
        (tmp_path / name).write_text(text)
    for language, name, text in blocks(page):
        if language == "json" and isinstance(document := json.loads(text), dict) and "stages" in document:
            assert parse_pipeline(text, tmp_path / "example.pipeline.json").stages
            if not (name or page.name == "components.md" or re.search("conn_id|read_file|callable", text)):
                run(document, tmp_path)


@having("pycon")
def test_python_sessions(page):
    text = "\n".join(text for language, _, text in blocks(page) if language == "pycon")
    failed, attempted = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0))

    assert (failed, bool(attempted)) == (0, True)


def test_the_dag_and_the_component_in_the_python_page(tmp_path):
    for _, name, text in blocks(ROOT / "docs" / "python.md"):
        if name:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
    (installed := tmp_path / "slugs-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: slugs\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[airflow_batch.components]\nslug = slugs:Slug\n")
    stages = [{"id": "it", "component": "slug", "config": {"text": "Hello {{input.who}}"}}]
    (tmp_path / "slug.pipeline.json").write_text(json.dumps({"stages": stages}))

    def output(*command):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout

    program = Path(sys.executable).with_name("airflow-batch")
    assert output(program, "run", "slug.pipeline.json", "--set", "who=You") == '"hello-you"\n'
    assert "What stands between the words" in output(program, "components", "slug")
    assert "'double.ranges'" in output(sys.executable, "-c", "from dags.orders import orders; print(orders().task_ids)")


def anchors(page):
    headings = re.findall("^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_pages_that_messages_name_exist():
    sources = [path for path in (ROOT / "airflow_batch").rglob("*") if path.suffix in (".py", ".js")]
    named = {each for path in sources for each in re.findall(r"docs/([a-z-]+\.md)#?([\w-]*)", path.read_text())}

    assert ("guards.md", "budgets") in named
    for file, anchor in named:
        assert (ROOT / "docs" / file).exists(), file
        assert not anchor or anchor in anchors(ROOT / "docs" / file), f"{file}#{anchor}"
