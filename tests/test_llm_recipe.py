"""The recipe for a language model in docs/guards.md, against a server that speaks the chat completions protocol."""

import json

import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import open_store
from tests.support.chat_server import PATH, completion, label, recipe
from tests.support.http_server import HttpServer

PRICE = 0.000021
TICKETS = ["Where is my invoice?", "Help!", "It is vague", 'A "quoted" {{ text }}']


@pytest.fixture
def model(monkeypatch):
    """It answers a vague ticket wrongly until it is told why, and a hopeless one always."""

    async def answer(request):
        asked = await request.json()
        system, text = (message["content"] for message in asked["messages"])
        if "hopeless" in text:
            return completion(asked, "I cannot say.")
        is_wrong = "vague" in text and "topic" not in system
        return completion(asked, json.dumps(label(text) | ({"topic": "unsure"} if is_wrong else {})))

    with HttpServer() as server:
        server.routes[PATH] = answer
        monkeypatch.setenv("AIRFLOW_CONN_LLM", server.connection(password="the-api-key"))
        yield server


def classify(folder, run_id, tickets, text=None, **given):
    if tickets:
        lines = (json.dumps({"id": number, "text": each}) + "\n" for number, each in enumerate(tickets))
        (folder / "tickets.jsonl").write_text("".join(lines))
    (path := folder / "classify.pipeline.yaml").write_text(text or recipe())
    run = open_run(open_store(str(folder / "work"), create=True), load_pipeline(path), run_id, given)
    stats = LocalRunner(run).finish()
    [saved] = (folder / "work/outputs").glob(f"*/{run_id}-*/classified.jsonl")
    return stats, [json.loads(line) for line in saved.read_text().splitlines()]


def test_answers_are_checked_paid_for_and_remembered(model, tmp_path):
    stats, saved = classify(tmp_path, "monday", TICKETS)
    assert saved == [{"id": number, "text": text, **label(text)} for number, text in enumerate(TICKETS)]
    assert stats["spent"] == {"ask": pytest.approx(5 * PRICE)}
    asked_again = json.loads(model.seen[-1].body)
    assert "Your last answer was refused: " in asked_again["messages"][0]["content"]
    assert asked_again["response_format"]["json_schema"]["schema"]["required"] == ["topic", "urgent"]
    assert model.seen[-1].headers["Authorization"] == "Bearer the-api-key"

    stats, saved = classify(tmp_path, "tuesday", [*TICKETS, "A new invoice"])
    assert (len(model.seen), stats["spent"], len(saved)) == (6, {"ask": PRICE}, 5)
    classify(tmp_path, "wednesday", None, model="another")
    assert len(model.seen) == 12


def test_a_ticket_without_a_good_answer_takes_three_calls(model, tmp_path):
    with pytest.raises(BatchError, match="ExpectationError"):
        classify(tmp_path, "monday", ["It is hopeless"])
    assert len(model.seen) == 3


def test_a_spent_budget_stops_the_run_and_a_raised_one_pays_for_the_rest(model, tmp_path):
    one_by_one, tickets = recipe().replace("max_parallel: 256", "max_parallel: 1"), ["Help!"] * 5
    with pytest.raises(BatchError, match="has spent its budget"):
        classify(tmp_path, "monday", tickets, one_by_one.replace("limit: 25", f"limit: {3 * PRICE:.6f}"))
    assert len(model.seen) == 3
    assert len(classify(tmp_path, "monday", None, one_by_one)[1]) == len(model.seen) == 5
