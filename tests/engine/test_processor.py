import asyncio
import doctest
import subprocess
import sys
import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest

from airflow_batch import BatchProcessor
from airflow_batch.engine.runners import processor
from airflow_batch.errors import BatchError


def twelfth(n):
    return 12 // n


async def twelfth_async(n):
    await asyncio.sleep(0)
    return twelfth(n)


@pytest.mark.parametrize("handler", [twelfth, twelfth_async])
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("awaited", [False, True])
def test_outcomes_come_in_input_order(handler, parallel, awaited):
    batch = BatchProcessor().register((n % 3 for n in range(1200)), handler, parallel=parallel)
    result = asyncio.run(batch.process_async()) if awaited else batch.process()
    assert result.successes == [12, 6] * 400
    assert [failure["index"] for failure in result.failures] == list(range(0, 1200, 3))
    assert [(each.item, each.status, each.result) for each in result[-3:-1]] == [
        (0, "failed", None),
        (1, "succeeded", 12),
    ]
    assert isinstance(result[-3].error, ZeroDivisionError)
    assert (len(result), result.stats["failed"]) == (1200, 400)


def test_it_can_be_registered_again():
    batch = BatchProcessor()
    with pytest.raises(BatchError, match="register"):
        batch.process()
    first = batch.register([1], twelfth).process()
    assert (first.successes, batch.register([2, 3], str).process().successes) == ([12], ["2", "3"])
    assert list(batch.register([], twelfth).process()) == []


@pytest.mark.parametrize(
    ("records", "options", "statuses"),
    [([0, 0], {}, ["failed"] * 2), ([1, 0, 1], {"max_failed_records": 0}, ["succeeded", "failed", "unprocessed"])],
)
def test_too_many_failures_raise_with_the_result(records, options, statuses):
    with pytest.raises(processor.BatchFailedError) as caught:
        BatchProcessor().register(records, twelfth, **options).process()
    assert [each.status for each in caught.value.result] == statuses
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_records_and_results_may_be_any_objects():
    cycle = []
    cycle.append(cycle)
    for odd in [object(), {(1, 2): Decimal(3)}, cycle, "\ud800", threading.Lock()]:
        result = BatchProcessor().register([odd, 1], lambda record, odd=odd: odd if record == 1 else 1 / 0).process()
        assert result.successes[0] is result.failures[0]["item"] is odd


def test_an_async_handler_runs_on_the_callers_event_loop():
    async def which(record):
        return asyncio.get_running_loop()

    async def main():
        return (await BatchProcessor().register([1], which).process_async()).successes == [asyncio.get_running_loop()]

    assert asyncio.run(main())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_coroutine_that_nothing_awaits_is_no_success():
    with pytest.raises(BatchError, match="async def"):
        BatchProcessor().register([1], lambda n: twelfth_async(n)).process()


def test_bulk_and_hooks():
    class Handler(list):
        def process(self, group):
            return [n * 2 for n in group]

        def on_batch_pause(self):
            self.append("pause")

        def clean(self):
            self.append("clean")

    batch = BatchProcessor().register(range(5), handler := Handler(), block_size=4, bulk={"size": 2, "results": "@"})
    assert (batch.process().successes, handler) == ([0, 2, 4, 6, 8], ["pause", "clean"])


def test_a_misspelt_option_is_named():
    with pytest.raises(BatchError, match="parallel"):
        BatchProcessor().register([1], twelfth, paralel=True)


def test_its_documented_example():
    assert doctest.testmod(processor) == (0, 2)


def test_it_does_not_import_airflow():
    script = (
        "import sys; from airflow_batch import BatchProcessor; BatchProcessor().register([1], str).process();"
        "print('airflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"False"


def test_a_dataclass_with_an_async_call_is_a_handler():
    @dataclass
    class Scale:
        factor: int

        async def __call__(self, n):
            return n * self.factor

    assert BatchProcessor().register([1, 2], Scale(3)).process().successes == [3, 6]


def test_the_thread_of_a_call_that_timed_out_ends_with_it():
    released, threads = threading.Event(), []

    def hang(n):
        threads.append(threading.current_thread())
        return n or released.wait()

    assert BatchProcessor().register([0, 1], hang, timeout="200ms").process().successes == [1]
    released.set()
    for thread in threads:
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)
