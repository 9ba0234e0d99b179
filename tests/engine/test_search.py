import json
from random import Random

import pytest
from msgspec import UNSET

from airflow_batch.engine.search.finding import Search, records_of
from airflow_batch.errors import BatchError, LimitError
from airflow_batch.store.local import LocalStore
from tests.support.running import loop, python, redrive, run, stage, stored_run

WORDS = ["red", "green", "blue", "Köln", 'say "hi"', "a/b"]
OUTCOMES = ["succeeded", "failed", "filtered", "unprocessed"]


def by_text(folder, text, limit=100, stage_id="each"):
    """Each step is taken by a new search, as each request is."""
    cursor, found, searched = None, [], []
    while True:
        step = Search(stored_run(folder), text, stage_id).by_text(cursor, limit)
        assert len(step.records) <= limit
        found, searched = found + step.records, [*searched, step.searched]
        if (cursor := step.cursor) is None:
            assert (sorted(searched), searched[-1]) == (searched, step.total)
            return found


def seen(record):
    detail = record.error["message"] if record.error else None if record.result is UNSET else record.result
    return record.index, record.outcome, record.item, detail


@pytest.mark.parametrize("seed", range(4))
def test_pages_and_searches_agree_with_a_plain_model(tmp_path, monkeypatch, limits, seed):
    limits(segment_bytes=900)
    limits(block_bytes=300)
    monkeypatch.setattr("airflow_batch.lists.stored.MB", 800)
    limits(search_step_seconds=-1000 if seed % 2 else 1000)
    random = Random(seed)
    items = [{"n": n, "word": random.choice(WORDS), "keep": random.random() < 0.8} for n in range(90)]
    answers = [random.choice(WORDS) for _ in items]
    bad = set(random.sample(range(90), 30))

    def send(item):
        if item["n"] in bad:
            raise ValueError(answers[item["n"]])
        return answers[item["n"]]

    body = [stage("keep", "filter", {"condition": "record.value.keep"}), python("send", send)]
    pipeline = {"stages": loop(*body, max_failed_records=-1, block_size=random.randint(3, 20), items_per_task=40)}
    run(pipeline, tmp_path, {"items": items})
    if seed > 1:
        bad -= set(random.sample(range(90), 45))
        redrive(pipeline, tmp_path)
    model = [
        (n, "failed" if n in bad else "succeeded", item, answers[n]) if item["keep"] else (n, "filtered", item, None)
        for n, item in enumerate(items)
    ]

    records = records_of(stored_run(tmp_path), "each")
    assert list(map(seen, records.at(list(range(95))))) == model
    for outcome in OUTCOMES:
        expected = [each for each in model if each[1] == outcome]
        for start in range(0, 70, 9):
            total, page = records.page(outcome, start, 11)
            assert (total, list(map(seen, page))) == (len(expected), expected[start : start + 11])
    for word in WORDS:
        expected = [each for each in model if word in (each[2]["word"], each[3])]
        assert list(map(seen, by_text(tmp_path, word.upper(), random.randint(2, 9)))) == expected


def test_a_record_that_was_never_reached_is_found(tmp_path):
    with pytest.raises(BatchError):
        run({"stages": loop(python("invert", lambda n: 1 / n))}, tmp_path, {"items": [1, 0, 777]})
    assert list(map(seen, by_text(tmp_path, "777"))) == [(2, "unprocessed", 777, None)]
    assert by_text(tmp_path, "index") == by_text(tmp_path, "message") == []


def test_without_collected_results_a_success_has_none(tmp_path):
    run({"stages": loop(python("same", lambda n: n), collect_results=False)}, tmp_path, {"items": [5, 6]})
    assert list(map(seen, by_text(tmp_path, "6"))) == [(1, "succeeded", 6, None)]


@pytest.mark.parametrize("text", ["KÖLN", "a/b", "r&d", '"id":7', 'say "hi"', "c:\\d", "two\nlines"])
def test_text_is_found_however_its_source_escaped_it(tmp_path, text):
    line = r'{"id": 7, "all": ["K\u00f6ln", "a\/b", "R\u0026D", "say \"hi\"", "C:\\d", "two\nlines"]}'
    files = {"rows.jsonl": f'{{"id": 1}}\n{line}\n{{"id": 2}}\n'}
    run({"stages": [stage("rows", "read_file", {"path": "rows.jsonl"})]}, tmp_path, files=files)
    assert [record.item for record in by_text(tmp_path, text, stage_id="rows")] == [json.loads(line)]


def test_a_search_goes_through_loops_and_then_readers(tmp_path, limits):
    limits(source_bytes_per_task=1)
    reader = stage("rows", "read_file", {"path": "*.jsonl", "max_failed_records": -1})
    stages = [reader, *loop(stage("same", "json_transform"), items="{{stages.rows.output}}")]
    run({"stages": stages}, tmp_path, files={"a.jsonl": "1\n{77\n2\n", "b.jsonl": "{\n77\n4\n"}, workers=2)
    found = [(record.of, record.index, record.outcome) for record in by_text(tmp_path, "77", 1, None)]
    assert found == [("each", 2, "succeeded"), ("rows", 1, "failed"), ("rows", 4, "succeeded")]
    by_index = Search(stored_run(tmp_path), "4").by_index()
    assert [(record.of, record.item) for record in by_index] == [("rows", 77)]


def test_a_record_is_reached_without_reading_the_others_files(tmp_path, monkeypatch, limits):
    limits(segment_bytes=1000)
    run({"stages": loop(python("same", lambda n: n), block_size=100)}, tmp_path, {"items": list(range(3000))})
    opened, original = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda store, key: opened.append(key) or original(store, key))
    assert list(map(seen, Search(stored_run(tmp_path), "2,999").by_index())) == [(2999, "succeeded", 2999, 2999)]
    assert sum(key.endswith(".jsonl") for key in opened) == 2


@pytest.mark.parametrize("text", ["", "x" * 1001], ids=["empty", "long"])
def test_the_text_has_limits(text):
    with pytest.raises(LimitError, match="1 to 1,000 characters"):
        Search(None, text)
