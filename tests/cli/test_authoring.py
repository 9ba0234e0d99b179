import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_batch.cli.reference import pages
from airflow_batch.pipeline import parse_pipeline, pipeline_schema
from airflow_batch.schemas import Schema

DOCS = Path(__file__).parents[2] / "docs"
GOOD = '{"stages": [{"id": "a", "component": "json_transform"}]}'


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("AIRFLOW__CORE__DAGS_FOLDER", raising=False)
    monkeypatch.delenv("AIRFLOW_CONFIG", raising=False)

    def run(*arguments, stdin="", status=0):
        program = Path(sys.executable).with_name("airflow-batch")
        done = subprocess.run([program, *arguments], cwd=tmp_path, input=stdin, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if status else done.stdout

    return run


def test_validate_takes_files_and_folders(command, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.pipeline.json").write_text(GOOD)
    assert command("validate", ".", "a.pipeline.json") == "1 pipeline, no problems.\n"
    assert "No *.pipeline.json" in command("validate", "sub", status=2)
    (tmp_path / "sub/a.pipeline.json").write_text(GOOD)
    (tmp_path / "b.pipeline.json").write_text(GOOD.replace("json_transform", "loger"))
    assert command("validate", ".", status=2).splitlines() == [
        "b.pipeline.json, line 1: stages[0].component: Unknown component 'loger'. Did you mean 'logger'?",
        "sub/a.pipeline.json: The name 'a' is taken by a.pipeline.json. Give one of them another `name`.",
        "2 problems.",
    ]


def test_eval(command, tmp_path):
    (tmp_path / "data.json").write_text('{"n": 2}')
    assert command("eval", "n * 2", "data.json") == command("eval", "n + 1", stdin='{"n": 3}') == "4\n"
    assert command("eval", "upper('é')") == '"É"\n'
    assert "length" in command("eval", "lenght(@)", status=2)
    assert "standard input, line 1" in command("eval", "@", stdin="{", status=2)
    assert "zero" in command("eval", "1 / 0", status=1)


def test_init_sets_up_airflows_folder_with_a_starter_that_runs(command, tmp_path):
    assert "$schema" in command("init")
    dags = tmp_path / "home/dags"
    assert "load_dags(globals())" in (dags / "batch_pipelines.py").read_text()
    starter = json.loads((dags / "starter.pipeline.json").read_text())
    assert Schema(json.loads((dags / starter["$schema"]).read_text())).accepts(starter)
    assert json.loads(command("run", dags / "starter.pipeline.json"))["total"] == 55


def test_init_keeps_the_users_files(command, tmp_path):
    own = {
        "mine.py": "import airflow_batch\nairflow_batch.load_dags(globals())",
        "pipeline.schema.json": "{}",
        "mine.pipeline.json": GOOD,
    }
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    command("init", ".")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == own
    (tmp_path / "mine.py").unlink()
    (tmp_path / "batch_pipelines.py").write_text("other = 1")
    assert "is not a loader" in command("init", ".", status=1)
    assert (tmp_path / "batch_pipelines.py").read_text() == "other = 1"


def test_schema(command):
    assert json.loads(command("schema")) == pipeline_schema()


def test_components(command):
    assert {"foreach", "http_request"} <= set(command("components").split())
    assert {"schema", "Example:"} <= set(command("components", "schema-validate").split())
    assert "Did you mean 'filter'?" in command("components", "fliter", status=2)


@pytest.mark.parametrize("name", ["memory", "docs/memory.md", "docs/memory.md.", "docs/memory.md#keys."])
def test_docs_prints_a_page_as_a_message_names_it(command, name):
    assert (DOCS / "memory.md").read_text(encoding="utf-8").strip() == command("docs", name).strip()


def test_docs_suggests_a_page(command):
    assert "Did you mean 'guards'?" in command("docs", "gaurds", status=2)


def test_the_generated_docs_are_current():
    for name, text in pages().items():
        assert (DOCS / name).read_text(encoding="utf-8") == text, "Run: python -m airflow_batch.cli.reference docs"


def test_the_format_pages_examples_are_valid():
    whole, _, bulk = re.findall(r"```json\n(.*?)```", (DOCS / "format.md").read_text(encoding="utf-8"), re.DOTALL)
    document = json.loads(whole)
    document["stages"][0]["config"]["loop_stages"].append("send")
    document["stages"].append(json.loads(bulk))
    assert parse_pipeline(json.dumps(document), "p").stages["each"].loop_stages[1].placement.bulk
