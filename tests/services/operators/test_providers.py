"""The providers' own operators and hooks, against servers on loopback, with the real command."""

import json
import os
import signal
import time

import pytest
from aiohttp import web

from dev.local_airflow import free_port
from tests.support.operators import BASH, HTTP, ITEM, S3_COPY, S3_HOOK, S3_KEY, SFTP, SQL, method, operator
from tests.support.postgres import Postgres
from tests.support.running import CommandLine, lay_out, loop, report, run, stage
from tests.support.s3 import KEYS, REGION

pytestmark = pytest.mark.slow
FILE = "test.pipeline.json"


@pytest.fixture
def command(tmp_path):
    def start(stages, status=0, **pipeline):
        lay_out({"stages": stages, **pipeline}, tmp_path)
        line.environment |= {
            name: text for name, text in os.environ.items() if name.startswith(("AIRFLOW_CONN", "AWS"))
        }
        out, start.log = line("run", FILE, "--run-id", "test", "--work-dir", "work", "--restart", status=status)
        return out and json.loads(out)

    start.line = line = CommandLine(tmp_path)
    yield start
    line.close()


def test_bash_and_the_log_of_a_failed_record(command):
    script = 'echo "checking $N"; [ "$N" != 7 ] || exit 3; [ "$N" != 8 ] || exit 99'
    bash = operator(BASH, {"bash_command": script, "env": {"N": ITEM}})
    result = command(loop(bash, items=list(range(200)), parallel=True, max_failed_records=1))
    assert result == [f"checking {n}" for n in range(200) if n not in (7, 8)]
    assert len(command.log.splitlines()) < 60
    shown, _ = command.line("show", FILE, "--run-id", "test", "--work-dir", "work", "--outcome", "failed")
    assert "exit code 3" in shown
    assert "checking 7" in shown


def test_validate_imports_the_class_and_try_and_mocks_do_not_run_it(command, tmp_path):
    lay_out({"stages": loop(operator(BASH, {"bash_command": f"echo {ITEM}"}), items=[1])}, tmp_path)
    assert "stages[1].config.args.bash_command" in command.line("validate", FILE, status=2)[1]
    bash = operator(BASH, {"bash_command": f"touch {tmp_path}/made", "env": {"N": ITEM}})
    tests = {"tests": [{"name": "it", "mocks": {"op": [{"output": "mocked"}]}, "expect": {"result": ["mocked"]}}]}
    lay_out({"stages": loop(bash, items=[1])}, tmp_path, {"test.test.json": json.dumps(tests)})
    assert "touch" in "".join(command.line("try", FILE))
    command.line("test", FILE)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("in_loop", [True, False])
def test_sigterm_kills_the_commands_that_are_running(in_loop, command, tmp_path):
    # The line is longer than a pipe holds, so the hook knows the process and reads from it before "started" appears.
    script = f"trap 'touch {tmp_path}/killed; exit 1' TERM; printf '%99999s\\n'; touch {tmp_path}/started; "
    script += "sleep 120 & wait"
    bash = operator(BASH, {"bash_command": script})
    lay_out({"stages": loop(bash, items=[1]) if in_loop else [bash]}, tmp_path)
    process = command.line.start("run", FILE, "--work-dir", "work")

    def wait_for(name):
        deadline = time.monotonic() + 90
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    wait_for("started")
    process.send_signal(signal.SIGTERM)
    assert "Stopped" in process.communicate(timeout=60)[1]
    wait_for("killed")


@pytest.mark.parametrize("deferrable", [False, True])
def test_http_waits_out_an_outage_and_fails_a_bad_record_alone(deferrable, command, server, connect, tmp_path):
    refusals = iter(range(15 if deferrable else 5))  # The async hook makes three attempts of its own.

    def answer(request):
        if request.query["n"] != "0" and next(refusals, None) is not None:
            return web.Response(status=503)
        return web.Response(status=404 if request.query["n"] == "9" else 200, text=request.query["n"])

    server.routes["/it"] = answer
    args = {"http_conn_id": connect(server.connection()), "endpoint": "it", "method": "GET", "data": {"n": ITEM}}
    get = operator(HTTP, {**args, "deferrable": deferrable}, effects=False)
    assert command(loop(get, items=list(range(10)), max_failed_records=1)) == list("012345678")
    assert "seems to be down" in command.log
    assert "404" in report(tmp_path)["failures"][0]["message"]


def test_sql_binds_parameters_and_tells_a_mistake_from_an_outage(command, connect, tmp_path):
    with Postgres() as postgres:
        args = {"conn_id": connect(postgres.connection()), "parameters": {"n": ITEM}}
        divide = operator(SQL, {**args, "sql": "SELECT 10 / %(n)s, DATE '2026-01-31', 1.10::numeric"}, effects=False)
        stages = loop(divide, items=[1, 0, 0, 0, 0, 5], max_failed_records=4, outage_timeout=1)
        assert command(stages) == [[[n, "2026-01-31", 1.1]] for n in (10, 2)]
    command(stages, status=1)
    assert report(tmp_path)["stats"]["unprocessed"] == 6
    assert "stayed down for 1 s" in command.log


def test_s3_sensors_copies_and_a_hooks_method(command, s3):
    names = [f"file {n}" for n in range(6)]
    for name in names:
        s3.put(f"in/{name}", name.encode())
    source, target, aws = s3.url(f"in/{ITEM}"), s3.url(f"out/{ITEM}"), {"aws_conn_id": s3.conn_id}
    sense = {**aws, "poke_interval": 0.1, "timeout": 1, "soft_fail": True}
    stages = loop(
        operator(S3_KEY, {**sense, "bucket_key": source}, id="poked"),
        operator(S3_COPY, {**aws, "source_bucket_key": source, "dest_bucket_key": target}, id="copy"),
        method(S3_HOOK, "read_key", aws, {"key": target}),
        items=[*names, "absent"],
        parallel=True,
    )
    # Its key appears only once it has deferred.
    late = {**aws, "bucket_key": s3.url("late"), "deferrable": True, "poke_interval": 0.2}
    put = method(S3_HOOK, "load_string", aws, {"string_data": "", "key": s3.url("late")}, id="put")
    pause = stage("pause", "python", {"callable": "time:sleep", "data": 3})
    stages += loop(
        operator(S3_KEY, late, id="deferred", when="context.item == 'waits'"),
        *({**each, "when": "context.item == 'puts'"} for each in (pause, put)),
        id="pair",
        items=["waits", "puts"],
        parallel=True,
        items_per_task=2,
    )
    assert command(stages, result="{{ [stages.each.output, stages.pair.stats.succeeded] }}") == [names, 2]


def test_sftp_puts_files_and_a_missing_one_fails_alone(command, sftp, connect, tmp_path):
    connect(sftp.connection(no_host_key_check=True), sftp.conn_id)
    for name in "abcd":
        (tmp_path / name).write_text(name)
    args = {"ssh_conn_id": sftp.conn_id, "local_filepath": f"{tmp_path}/{ITEM}", "remote_filepath": f"/{ITEM}.txt"}
    stages = loop(operator(SFTP, args), items=list("abcde"), parallel=True, max_failed_records=1)
    command(stages)
    assert sftp.listing() == ["a.txt", "b.txt", "c.txt", "d.txt"]
    assert "Connected" not in command.log


def test_a_hook_whose_service_is_down_leaves_its_records_unprocessed(command, connect, tmp_path):
    init = {"http_conn_id": connect(f"http://127.0.0.1:{free_port()}"), "method": "GET"}
    get = method("airflow.providers.http.hooks.http:HttpHook", "run", init, {"endpoint": ITEM}, effects=False)
    command(loop(get, items=list("abcde"), outage_timeout=1), status=1)
    assert report(tmp_path)["stats"]["unprocessed"] == 5


@pytest.mark.parametrize(
    "library", ["botocore.session", "psycopg", "psycopg2", "MySQLdb", "mysql.connector", "paramiko"]
)
def test_each_librarys_refused_connection_is_an_outage_however_it_is_wrapped(library):
    from botocore.config import Config

    from airflow_batch.services.operators.errors import classified

    module, port = pytest.importorskip(library), free_port()

    def connect():
        if library == "paramiko":
            return module.SSHClient().connect("127.0.0.1", port)
        if library != "botocore.session":
            return module.connect(host="127.0.0.1", port=port)
        place = {"endpoint_url": f"http://127.0.0.1:{port}", "config": Config(retries={"max_attempts": 0})}
        return module.get_session().create_client("s3", REGION, **place, **KEYS).list_buckets()

    with pytest.raises(Exception) as caught:  # noqa: PT011
        connect()
    wrapper = RuntimeError("The provider's words.")
    assert classified(wrapper) is wrapper
    wrapper.__context__ = caught.value
    meant = classified(wrapper)
    assert (isinstance(meant, ConnectionError), type(meant).__name__) == (True, "RuntimeError")


def test_amazons_operators_pass_their_hook_on_unless_its_settings_differ(s3, tmp_path):
    from airflow.providers.amazon.aws.operators.s3 import S3ListOperator

    hooks = []

    class Listing(S3ListOperator):
        def execute(self, context):
            hooks.append(self.hook)
            return self.hook.region_name

    regions = [REGION, REGION, "eu-west-1", REGION]
    listing = operator(Listing, {"bucket": s3.name, "aws_conn_id": s3.conn_id, "region_name": ITEM})
    assert run({"stages": loop(listing, items=regions)}, tmp_path) == regions
    assert len(set(map(id, hooks))) == 2
