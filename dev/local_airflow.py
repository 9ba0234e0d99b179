"""A whole Airflow on loopback, for `make run`, the tests and the benchmarks.

It starts the components of `airflow standalone` itself, as that command also serves logs on every network interface.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import psutil

_T = TypeVar("_T")
COMPONENTS = {
    "api-server": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "dag-processor": ["dag-processor"],
}
# SQLite has one writer at a time, and on a busy machine its default wait of five seconds is not enough.
_LOCK_SECONDS = 60


class AirflowError(Exception):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class LocalAirflow:
    def __init__(
        self,
        home: Path,
        dags: Path,
        port: int | None = None,
        env: dict[str, str] | None = None,
        prefix: str = "",
        python: str = sys.executable,
    ) -> None:
        """`python` is the interpreter of the environment that has Airflow."""
        self.python = Path(python).absolute()
        self.home, self.dags, self.port = home.absolute(), dags.absolute(), port or free_port()
        self.url = f"http://127.0.0.1:{self.port}{prefix}"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.env = {
            # The user's own settings could point this Airflow at a real one's database.
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("AIRFLOW__", "AIRFLOW_CONFIG"))
            },
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__BASE_URL": f"{self.url}/",
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": "8",
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(Path(__file__).with_name("plugins")),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,viewer:viewer",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home}/airflow.db?timeout={_LOCK_SECONDS}",
            **(env or {}),
        }
        self.api = httpx.Client(base_url=f"{self.url}/api/v2", timeout=60, trust_env=False)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError as error:
            raise AirflowError(f"Port {self.port} is in use ({error.strerror}).") from None
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._passwords.exists():
            self._passwords.write_text(json.dumps({user: secrets.token_urlsafe(12) for user in ("admin", "viewer")}))
        if self.spawn("migrate", ["db", "migrate"]).wait():
            raise AirflowError(f"Airflow's database could not be set up:\n{self.output('migrate')}")
        del self.processes["migrate"]
        for name, arguments in COMPONENTS.items():
            self.spawn(name, arguments)
        self.api.headers["Authorization"] = f"Bearer {self.until('the API server', lambda: self.token('admin'))}"

    def spawn(self, name: str, arguments: list[str], env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        with (self.home / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [self.python, "-m", "airflow", *arguments],
                env=self.env | (env or {}),
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.processes[name]

    def stop(self, *names: str, grace: float = 10) -> None:
        """Ends these components, or all, with whatever they have started. Without `grace`, it is a crash."""
        started = [self.processes.pop(name) for name in names or list(self.processes)]
        family = []
        for process in started:
            with suppress(psutil.NoSuchProcess):
                family += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            process.send_signal(signal.SIGTERM if grace else signal.SIGKILL)
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(process.poll() is None for process in started):
            time.sleep(0.1)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process in started:
            process.wait()

    def output(self, name: str) -> str:
        return (self.home / f"{name}.log").read_text(errors="replace")[-4000:]

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise AirflowError(f"Airflow's {name} has stopped:\n{self.output(name)}")

    def until(self, what: str, probe: Callable[[], _T | None], timeout: float = 180, pause: float = 0.3) -> _T:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self.check()
            with suppress(httpx.TransportError):
                if found := probe():
                    return found
            time.sleep(pause)
        raise AirflowError(f"Waited {timeout:g} s in vain for {what}.")

    def password(self, user: str) -> str:
        return str(json.loads(self._passwords.read_text())[user])

    def token(self, user: str) -> str:
        login = {"username": user, "password": self.password(user)}
        return str(self.request("POST", f"{self.url}/auth/token", json=login)["access_token"])

    def request(self, method: str, path: str, **arguments: Any) -> Any:
        """The answer's JSON, or None if there is no such thing."""
        response = self.api.request(method, path, **arguments)
        if response.is_error and not (response.status_code == 404 and method == "GET"):
            raise AirflowError(f"{method} {path}: {response.status_code} {response.text[:2000]}")
        return response.json() if response.is_success and response.content else None

    def dag(self, dag_id: str, check: Callable[[dict[str, Any]], bool] = lambda dag: True) -> dict[str, Any]:
        """Waits until the DAG has been parsed, and passes the check."""

        def parsed() -> dict[str, Any] | None:
            found = self.request("GET", f"/dags/{dag_id}")
            details = found and not found["is_stale"] and self.request("GET", f"/dags/{dag_id}/details")
            return details if details and check(details) else None

        return self.until(f"the DAG {dag_id}", parsed)

    def unpause(self, dag_id: str) -> None:
        if self.dag(dag_id)["is_paused"]:
            self.request("PATCH", f"/dags/{dag_id}", json={"is_paused": False})

    def trigger(self, dag_id: str, conf: dict[str, Any] | None = None, run_id: str | None = None) -> "DagRun":
        self.unpause(dag_id)
        body = {"logical_date": None, "conf": conf or {}, "dag_run_id": run_id}
        created = self.request("POST", f"/dags/{dag_id}/dagRuns", json=body)
        return DagRun(self, dag_id, created["dag_run_id"])

    @property
    def _passwords(self) -> Path:
        return self.home / "simple_auth_manager_passwords.json.generated"


class DagRun:
    def __init__(self, airflow: LocalAirflow, dag_id: str, run_id: str) -> None:
        self.airflow, self.dag_id, self.run_id = airflow, dag_id, run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"

    def get(self, path: str = "", **params: Any) -> Any:
        return self.airflow.request("GET", self.path + path, params=params)

    def wait(self, timeout: float = 300) -> str:
        """Its final state."""

        def ended() -> str | None:
            state: str = self.get()["state"]
            return state if state in ("success", "failed") else None

        return self.airflow.until(f"the run of {self.dag_id}", ended, timeout, pause=0.5)

    def xcom(self, task_id: str = "result", map_index: int = -1, key: str = "return_value") -> Any:
        entry = self.get(f"/taskInstances/{task_id}/xcomEntries/{key}", map_index=map_index)
        return entry and entry["value"]

    def tasks(self, task_id: str | None = None) -> list[dict[str, Any]]:
        found = self.get("/taskInstances", limit=100, **({"task_id": task_id} if task_id else {}))["task_instances"]
        return sorted(found, key=lambda task: (task["task_id"], task["map_index"]))

    def log(self, task_id: str = "*") -> str:
        folder = self.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.run_id}"
        lines = []
        for path in sorted(folder.glob(f"task_id={task_id}/**/*.log")):
            for entry in map(json.loads, path.read_text().splitlines()):
                errors = (f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", ()))
                lines.append(" ".join([entry["event"], *errors]))
        return "\n".join(lines)

    def clear(self, *tasks: str | tuple[str, int], downstream: bool = True, only_failed: bool = False) -> None:
        """Clears these tasks or mapped instances, or the whole run."""
        body = {"dag_run_id": self.run_id, "dry_run": False, "only_failed": only_failed, "task_ids": tasks or None}
        body["include_downstream"] = downstream
        self.airflow.request("POST", f"/dags/{self.dag_id}/clearTaskInstances", json=body)
