"""Variables, and the inputs and Variables that are secret."""

import json
import logging

import pytest
from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS
from cryptography.fernet import Fernet

from airflow_batch.engine import secret_inputs, variables
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError
from airflow_batch.pipeline.secret_places import secret_places
from tests.support.running import CommandLine, lay_out, loop, python, redrive, run, stage, stored_run

SECRET = 'hunter2-"é"-' + "0123456789abcdef" * 10
DECLARED = {"properties": {"token": {"type": "string", "writeOnly": True}, "region": {"default": "eu"}}}


@pytest.fixture(autouse=True)
def no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "")


def stored_text(folder):
    return "".join(path.read_text() for path in (folder / "work").rglob("*") if path.is_file())


def leaky(source, seen):
    """A pipeline that tries to show its secret in each way, and that fails until `seen` holds something."""

    def call(secret):
        if not seen:
            logging.getLogger("theirs").warning("Sending %r", secret)
            raise ValueError(f"refused {secret}")
        seen.append(secret)

    stages = loop(
        stage("say", "logger", {"message": f"With {{{{ {source} }}}}", "data": f"{{{{ [{source}] }}}}"}),
        stage("cut", "json_transform", {"data": f"{{{{ abs({source}) }}}}"}, when="record.value == 1"),
        python("call", call, {"data": f"{{{{ {source} }}}}"}),
        items=[1, 2],
        break_on_error=False,
    )
    return {"input": DECLARED, "stages": stages}


@pytest.mark.parametrize("fernet_key", ["", Fernet.generate_key().decode()], ids=["no key", "a key"])
@pytest.mark.parametrize("source", ["input.token", "var.api_key"])
def test_a_secret_stays_out_of_logs_errors_and_the_store_and_serves_a_redrive(
    tmp_path, monkeypatch, caplog, source, fernet_key
):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", fernet_key)
    monkeypatch.setenv("AIRFLOW_VAR_API_KEY", SECRET)
    caplog.set_level(logging.INFO)
    pipeline = leaky(source, seen := [])

    with pytest.raises(BatchError, match=r"refused \*\*\*") as caught:
        run(pipeline, tmp_path, {"token": SECRET} if source == "input.token" else {})
    seen.append("mended")
    redrive(pipeline, tmp_path)

    assert seen == ["mended", SECRET]
    assert "say: With ***" in caplog.text
    assert "hunter2" not in f"{caught.value}{caplog.text}{stored_text(tmp_path)}{stored_run(tmp_path).input()}"
    keys = [path.stat().st_mode & 0o777 for path in tmp_path.rglob(secret_inputs.KEY_FILE)]
    assert keys == ([0o600] if source == "input.token" and not fernet_key else [])


def test_an_include_stores_no_secret_that_it_is_given_and_follows_its_other_input(tmp_path):
    given = {"login": {"token": "{{ input.token }}", "n": "{{ stages.n.output }}"}}
    files = {"a.json": json.dumps(reading("{{ length(input.login.token) * input.login.n }}"))}

    def pipeline(n):
        stages = [
            stage("n", "json_transform", {"data": n}),
            stage("inc", "include", {"path": "a.json", "input": given}),
        ]
        return {"input": DECLARED, "stages": stages}

    assert run(pipeline(1), tmp_path, {"token": SECRET}, files) == len(SECRET)
    assert redrive(pipeline(2), tmp_path) == 2 * len(SECRET)
    assert "hunter2" not in stored_text(tmp_path)


def test_without_a_key_airflow_stores_no_secret_and_gives_it_again(tmp_path):
    pipeline, given = leaky("input.token", seen := []), {"token": SECRET}
    assert secret_inputs.offer_input("test", lay_out(pipeline, tmp_path), given) == [SECRET]
    with pytest.raises(BatchError):
        run(pipeline, tmp_path, given)
    seen.append("mended")

    redrive(pipeline, tmp_path)

    assert (seen[1:], stored_run(tmp_path).manifest.secret_input.token) == ([SECRET], None)
    assert not (tmp_path / "home" / secret_inputs.KEY_FILE).exists()


def test_a_lost_key_is_explained_and_the_input_can_be_given_again(tmp_path):
    lay_out({"input": DECLARED, "stages": [stage("n", "json_transform", {"expression": "length(token)"})]}, tmp_path)
    command, arguments = CommandLine(tmp_path), ("test.pipeline.json", "--run-id", "a")
    command("run", *arguments, "--set", "token=hunter2")
    (tmp_path / secret_inputs.KEY_FILE).unlink()

    assert "Give the same input again" in command("redrive", *arguments, status=1)[1]
    assert command("run", *arguments, "--set", "token=hunter2")[0] == "7\n"


@pytest.mark.parametrize(
    "login",
    [
        {"properties": {"pin": {"format": "password", "pattern": "^[0-9]+$"}}},
        {"properties": {"pin": {"$ref": "#/$defs/secret"}}, "minProperties": 2},
        {"writeOnly": True, "properties": {"pin": {"type": "integer"}}},
    ],
)
def test_a_secret_that_breaks_its_schema_is_not_quoted(tmp_path, login):
    schema = {"properties": {"login": login}, "$defs": {"secret": {"writeOnly": True}}}

    with pytest.raises(InvalidInputError, match=r"login(\.pin)?: \*\*\* ") as caught:
        run({"input": schema, "stages": [stage("t", "logger")]}, tmp_path, {"login": {"pin": SECRET}})

    assert "hunter2" not in str(caught.value)


def test_secrets_are_found_at_any_depth():
    account = {"anyOf": [{"properties": {"key": {"writeOnly": True}, "next": {"$ref": "#/$defs/account"}}}]}
    schema = {"additionalProperties": {"items": {"$ref": "#/$defs/account"}}, "$defs": {"account": account}}

    places = secret_places(schema, {"eu": [{"name": "a"}, {"key": 1, "next": {"key": 2}}]})

    assert places == [("eu", 1, "key"), ("eu", 1, "next", "key")]


def test_our_words_for_secrets_are_those_of_airflow():
    assert [word for word in DEFAULT_SENSITIVE_FIELDS if not variables._SENSITIVE.search(word)] == []


def reading(data):
    return {"stages": [stage("t", "json_transform", {"data": data})]}


def test_variables_are_fixed_at_the_start_but_a_renewed_secret_is_taken(tmp_path, monkeypatch):
    for name in ("REGION", "TOKEN", "TIER"):
        monkeypatch.setenv(f"AIRFLOW_VAR_{name}", "old")
    assert run(reading(["{{ var.region }}", "{{ length(var.token) }}"]), tmp_path) == ["old", 3]
    for name in ("REGION", "TOKEN", "TIER"):
        monkeypatch.setenv(f"AIRFLOW_VAR_{name}", "newer")

    edited = reading(["{{ var.region }}", "{{ length(var.token) }}", "{{ var.tier }}"])

    assert redrive(edited, tmp_path) == ["old", 5, "newer"]


def test_a_missing_variable_fails_the_run_before_any_stage(tmp_path):
    calls, shared = [], json.dumps(reading(["{{ var.a }}", "{{ not_null(var.b, 1) }}"]))
    stages = [python("first", calls.append), stage("inc", "include", {"path": "a.json"}, depends_on=["first"])]

    with pytest.raises(BatchError, match="AIRFLOW_VAR_A") as caught:
        run({"stages": stages}, tmp_path, files={"a.json": shared})

    assert (calls, "'b'" in str(caught.value)) == ([], False)


@pytest.mark.parametrize("data", ["{{ var }}", "{{ var.limits.most }}", "var.region"])
def test_mistakes_with_variables_are_refused(tmp_path, data):
    with pytest.raises(InvalidPipelineError, match=r"config\.data"):
        lay_out(reading(data), tmp_path)


def test_the_command_line_reads_variables_without_importing_airflow(tmp_path):
    lay_out(reading(["{{ var.region }}", "{{ length(var.token) }}"]), tmp_path)
    command = CommandLine(tmp_path)
    command.environment |= {"AIRFLOW_VAR_REGION": "007", "AIRFLOW_VAR_TOKEN": "t", "PYTHONPROFILEIMPORTTIME": "1"}

    out, err = command("run", "test.pipeline.json")

    assert (json.loads(out), " airflow.sdk" in err) == (["007", 1], False)
