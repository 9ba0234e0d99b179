"""Times are ordered by instant, and nothing depends on the machine's zone."""

import time
from datetime import UTC, datetime, timedelta, timezone
from random import Random

import pytest

from airflow_batch import dates
from airflow_batch.expressions import InvalidValueError, compile_expression, search
from tests.support.expressions import Blocks


@pytest.fixture(autouse=True)
def in_new_york(monkeypatch):
    monkeypatch.setenv("TZ", "EST5EDT")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def random_times(random):
    offsets = random.sample([0, 0, 60, 120, -330], random.choice([1, 1, 3]))
    fractions = random.choice([[0], [0, 250_000, 1]])
    for _ in range(random.randrange(1, 25)):
        moment = datetime(2026, 10, 25, tzinfo=UTC) + timedelta(minutes=random.randrange(-90, 90, 30))
        moment = moment.replace(microsecond=random.choice(fractions))
        yield moment.astimezone(timezone(timedelta(minutes=random.choice(offsets)))).isoformat().replace("+00:00", "Z")


def test_order_agrees_with_datetime():
    random, read = Random(1), datetime.fromisoformat
    function = compile_expression("[sort(@), min(@), max(@), max_by(@, &@), sort_by(@, &[1, @]), [?@ >= $[0]]]")
    for _ in range(300):
        times = list(random_times(random))
        ordered, least, most = sorted(times, key=read), min(times, key=read), max(times, key=read)
        later = [text for text in times if read(text) >= read(times[0])]
        assert function(times) == [ordered, least, most, most, ordered, later]
        assert search("[min(@), max(@), max_by(@, &@)]", Blocks(times, [3])) == [least, most, most]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t > '2026-03-01T11:00:00Z'", False),
        ("t < '2026-03-01 10:00:00.000000001+00'", True),
        ("t > '2026-03-01T11'", True),
        ("format_date(t, '%s %%s')", "1772359200 %s"),
        ("format_date('2026-03-01', '%s %Z')", "1772323200 UTC"),
        ("parse_date('Mon, 05 Jan 2026 00:08:48 GMT', '%a, %d %b %Y %H:%M:%S %Z')", "2026-01-05T00:08:48Z"),
        ("parse_date('2026-01-05 00:08 -0500 (EST)', '%Y-%m-%d %H:%M %z (%Z)')", "2026-01-05T05:08:00Z"),
        ("parse_date('-1.5', '%s')", "1969-12-31T23:59:58.500000Z"),
        ("to_zone('2026-10-25T01:10:00', 'Europe/Berlin')", "2026-10-25T02:10:00+01:00"),
        ("to_zone(t, 'UTC')[:13]", "2026-03-01T10"),
        ("[add_months('2024-02-29', 12), add_months('2026-01-31', -2)]", ["2025-02-28", "2025-11-30"]),
    ],
)
def test_examples(text, expected):
    data = {"t": "2026-03-01T12:00:00+02:00"}
    assert search(text, data) == compile_expression(text)(data) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parse_date('2026-01-05 00:08 EST', '%Y-%m-%d %H:%M %Z')", "such as EST does not fix an offset"),
        ("to_zone('2026-01-05', 'Europe/Berln')", "Did you mean 'Europe/Berlin'"),
        ("to_zone('2026-01-05', 'localtime')", "is not a time zone"),
        ("add_months('9999-12-01', 1)", "cannot add 1 months"),
        ("add_months('2026-01-01', 1.5)", "whole number"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(InvalidValueError, match=message):
        search(text, {})


@pytest.mark.parametrize("form", ["%Y", "%d/%m/%Y %H:%M:%S", "é%m\n%d", "%Y%%", "%d %b", "100%", "plain"])
@pytest.mark.parametrize("year", [999, 2026])
def test_a_format_of_plain_numbers_gives_what_strftime_does(form, year):
    moment = datetime(year, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert dates.formatted(moment, form) == moment.strftime(form)
