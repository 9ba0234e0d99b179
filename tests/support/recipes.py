"""What happens to each recipe in dags/ over several days, on whichever runner a test supplies.

A story takes `run`, which runs its pipeline once with the given input and returns the result, and the `Services`.
Stories use routes and tables of their own, so they can share those services and run side by side.
"""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres

DAGS = Path(__file__).parents[2] / "dags"


@dataclass
class Services:
    api: HttpServer
    database: Postgres
    folder: Path

    @property
    def connections(self):
        apis = dict.fromkeys(("catalog", "crm", "profiles", "billing", "helpdesk"), self.api.connection())
        return apis | dict.fromkeys(("shop", "warehouse"), self.database.connection())

    def file(self, name, *lines):
        (path := self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return str(path)


class Collection:
    """An API's collection, whose members are set by PUT and removed by DELETE."""

    def __init__(self, api, path, ids):
        self.members, self.refused, self._calls = {}, set(), []
        api.routes |= {f"{path}/{id}": lambda request, id=id: self._answer(request, id) for id in ids}

    async def _answer(self, request, id):
        self._calls.append(f"{request.method} {id}")
        if id in self.refused:
            return web.Response(status=422)
        if request.method == "PUT":
            self.members[id] = await request.json()
        elif request.method == "DELETE":
            del self.members[id]
        return {"id": id}

    def take_calls(self):
        calls, self._calls = sorted(self._calls), []
        return calls


class Folder:
    """A local folder with the methods of a `Bucket`."""

    def __init__(self, path):
        self.path = path

    def url(self, key):
        return str(self.path / key)

    def put(self, key, content):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_text(content)

    def listing(self):
        return [path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()]


def deploy(airflow, services, recipes):
    """Gives an Airflow the connections, and these recipes, each with its value of `tasks`. Returns a `run` for each."""
    for name, text in services.connections.items():  # Other tests on this Airflow have a `shop` of their own.
        airflow.request("POST", "/connections", json={"connection_id": f"recipe_{name}", **json.loads(text)})
    for name, tasks in recipes.items():
        # A run that the schedule started would come between a story's days.
        text = re.sub("^schedule: .*", "", (DAGS / f"{name}.pipeline.yaml").read_text(), flags=re.M)
        text = text.replace("conn_id: ", "conn_id: recipe_")
        (draft := airflow.dags / f".{name}").write_text(f"{text}tasks: {tasks}\n")
        draft.rename(airflow.dags / f"{name}.pipeline.yaml")
    airflow.parse()

    def run(name, **given):
        dag_run = airflow.trigger(name, given)
        assert dag_run.wait(timeout=600) == "success", dag_run.log()
        return dag_run.xcom()

    return {name: partial(run, name) for name in recipes}


def delivered(place):
    """Each file below `deliveries`, as its folder and name, without the run's id between them."""
    keys = (key.split("/") for key in place.listing() if key.startswith("deliveries/"))
    return sorted(f"{parts[1]}/{parts[-1]}" for parts in keys)


def quarantined(name):
    return [f"quarantine/{name}", f"quarantine/{name}.error.txt"]


def supplier_snapshot(run, services):
    catalog = Collection(services.api, "/products", "ABCD")

    def day(*rows):
        run(source=services.file("snapshot.csv", "sku,price", *rows))
        return catalog.take_calls()

    assert day("A,1", "B,2", "C,3") == ["PUT A", "PUT B", "PUT C"]
    catalog.refused = {"D"}
    assert day("A,1", "B,2.5", "D,4") == ["DELETE C", "PUT B", "PUT D"]
    catalog.refused = set()
    assert day("D,4", "B,2.5", "A,1") == ["PUT D"]
    assert {sku: each["price"] for sku, each in catalog.members.items()} == {"A": 1, "B": 2.5, "D": 4}


def incremental_sync(run, services):
    crm, execute = Collection(services.api, "/accounts", range(1, 7)), services.database.execute
    execute("CREATE TABLE accounts (id int PRIMARY KEY, plan text, updated_at timestamptz)")

    def day(**times):
        for name, time in times.items():
            execute(
                f"INSERT INTO accounts VALUES ({name[1:]}, 'as of {time}', '2026-03-01 {time}Z')"
                " ON CONFLICT (id) DO UPDATE SET plan = excluded.plan, updated_at = excluded.updated_at"
            )
        return run()["total"], crm.take_calls()

    assert day(_1="06:00", _2="11:30", _3="12:00") == (3, ["PUT 1", "PUT 2", "PUT 3"])
    # Account 4 shares the watermark's time, 5 has committed late, and 6 is refused until it is older than the overlap.
    crm.refused = {6}
    assert day(_2="18:00", _4="12:00", _5="11:45", _6="12:30") == (5, ["PUT 2", "PUT 4", "PUT 5", "PUT 6"])
    crm.refused = set()
    assert day() == (5, ["PUT 6"])
    assert day() == (1, [])
    assert {id: each["plan"] for id, each in crm.members.items()} == dict(execute("SELECT id, plan FROM accounts"))


def inbox(run, services, place=None):
    place = place or Folder(services.folder)

    def day(**files):
        for name, rows in files.items():
            place.put(f"deliveries/inbox/{name}.csv", f"id,quantity\n{rows}")
        return run(folder=place.url("deliveries"))

    assert day(north="a,1\nb,2\n", south="c,3\nd,many\n", west="") == {"rows": 2, "rejected": ["south.csv"]}
    assert day(east='e,"5') == {"rows": 0, "rejected": ["east.csv"]}
    assert day(north="b,20\n") == {"rows": 1, "rejected": []}
    assert services.database.execute("SELECT id, quantity FROM deliveries ORDER BY id") == [("a", 1), ("b", 20)]
    archived = ["archive/north.csv", "archive/north.csv", "archive/west.csv"]
    assert delivered(place) == [*archived, *quarantined("east.csv"), *quarantined("south.csv")]


def paid_enrichment(run, services):
    profiles = Collection(services.api, "/companies", ["a.example", "b.example", "c.example", "d.example"])

    def day(**domains):
        rows = (f"{name}@example.com,{domain}" for name, domain in domains.items())
        written = run(source=services.file("leads.csv", "email,domain", *rows))
        leads = map(json.loads, Path(written["path"]).read_text().splitlines())
        assert [lead["company"]["id"] for lead in leads] == list(domains.values())
        return profiles.take_calls()

    assert day(sales="a.example", info="b.example") == ["GET a.example", "GET b.example"]
    assert day(office="c.example", sales="a.example", info="d.example") == ["GET c.example", "GET d.example"]
    assert day(sales="a.example", office="c.example") == []


def event_replay(run, services):
    applied, refused, keys = {"north": [], "south": []}, {4}, {}

    async def receive(request):
        event = await request.json()
        keys.setdefault(event["id"], []).append(request.headers["Idempotency-Key"])
        if event["id"] in refused:
            return web.Response(status=409)
        applied[event["customer"]].append(event["id"])
        return {}

    def day(count):
        events = ({"id": id, "customer": ["south", "north"][id % 2]} for id in range(1, count + 1))
        return run(source=services.file("events.jsonl", *map(json.dumps, events)))

    services.api.routes["/events"] = receive
    assert day(7) == [[4, "HttpStatusError"], [6, "BlockedError"]]
    assert day(8) == [[4, "HttpStatusError"], [6, "BlockedError"], [8, "BlockedError"]]
    assert applied == {"north": [1, 3, 5, 7], "south": [2]}
    refused.clear()
    assert day(9) == []
    assert applied == {"north": [1, 3, 5, 7, 9], "south": [2, 4, 6, 8]}
    assert keys[4] == 3 * keys[4][:1]


def api_mirror(run, services):
    api, execute, tickets, comments = services.api, services.database.execute, {}, {}

    def page(request, items):
        start = int(request.query.get("start", 0))
        following = str(request.rel_url.update_query(start=start + 2)) if start + 2 < len(items) else None
        return {"data": items[start : start + 2], "next": following}

    def update(id, time, count, **fields):
        tickets[id] = {"id": id, "updated_at": f"2026-03-01T{time}:00Z", **fields}
        comments[id] = [{"id": 10 * id + number, "ticket_id": id} for number in range(count)]
        api.routes[f"/tickets/{id}/comments"] = lambda request: page(request, comments[id])

    api.routes["/tickets"] = lambda request: page(
        request, [each for each in tickets.values() if each["updated_at"] >= request.query["updated_since"]]
    )
    update(1, "06:00", 3)
    update(2, "07:00", 1)
    update(3, "12:00", 0)
    assert run() == {"tickets": 3, "comments": 4}
    update(2, "12:30", 2, priority="high")
    assert run() == {"tickets": 2, "comments": 2}
    assert run() == {"tickets": 2, "comments": 0}
    assert execute("SELECT id, priority FROM tickets ORDER BY id") == [(1, None), (2, "high"), (3, None)]
    assert execute("SELECT array_agg(id ORDER BY id) FROM comments") == [([10, 11, 12, 20, 21],)]
    assert [len(api.asked(f"/tickets/{id}/comments")) for id in tickets] == [2, 2, 1]


STORIES = {
    story.__name__.replace("_", "-"): story
    for story in (supplier_snapshot, incremental_sync, inbox, paid_enrichment, event_replay, api_mirror)
}
