import json
from decimal import Decimal

import pytest

from airflow_batch import records, xcom
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from airflow_batch.xcom import MARK, exact_xcom, readable_xcom, resolve
from tests.support.running import plain


@pytest.fixture
def through_xcom(tmp_path, monkeypatch):
    store = open_store(str(tmp_path), create=True)
    monkeypatch.setattr(xcom, "open_store", lambda: store)
    return lambda value: json.loads(json.dumps(readable_xcom(exact_xcom(value, store, "here"))))


def test_a_small_value_stays_plain(through_xcom):
    assert through_xcom([{"a": 1}]) == [{"a": 1}]


@pytest.mark.parametrize("value", [{"__classname__": "x"}, {MARK: "json"}, "\0", 2**70, [*range(30_000)]], ids=type)
def test_what_xcom_cannot_hold_comes_back_as_it_was(value, through_xcom):
    assert MARK in (xcom := through_xcom([value]))
    assert plain(resolve(xcom)) == list(records(xcom)) == [value]


@pytest.mark.parametrize("count", [1, 5000])
def test_a_task_gets_floats_for_long_numbers_unless_it_asks_for_their_digits(count, through_xcom):
    amounts = [Decimal("12345678901234567.89")] * count
    assert list(records(through_xcom(amounts))) == [1.2345678901234568e16] * count
    assert list(records(exact_xcom(amounts, xcom.open_store(), "here"), exact=True)) == amounts


@pytest.mark.parametrize("value", [5, {MARK: "stored", "key": "../secret.json"}])
def test_records_refuses_what_is_no_list_of_the_store(value, through_xcom):
    with pytest.raises(BatchError):
        records(value)
