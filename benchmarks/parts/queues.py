"""Queues against consumers written by hand, and an inbox against its own size."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.harness import Bench, BenchError, Command, Measure, Row, call, faster, ours, row
from benchmarks.pipelines import loop, stage
from tests.support.brokers import KafkaQueue, RedisQueue, SqsQueue, kafka_cluster
from tests.support.redis import redis_server

CALL = stage("call", "python", callable="benchmarks.peers.queues:call")
_PLAIN_SAMPLE = 150
"""The plain loop does 50 messages a second, so its time for all is worked out from so many."""


@contextmanager
def _moto() -> Iterator[str]:
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    (server := ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)).start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


_BROKERS: dict[str, tuple[str, Any, Any, int]] = {
    "redis": ("Redis", redis_server, RedisQueue, 100_000),
    "kafka": ("Kafka", kafka_cluster, KafkaQueue, 100_000),
    "sqs": ("SQS", _moto, SqsQueue, 5_000),
}


def draining(broker: str, bench: Bench) -> Iterator[Row]:
    name, server, kind, count = _BROKERS[broker]
    count, address = bench.size(count), bench.enter_context(server())

    def filled(size: int) -> Any:
        bodies, queue = [json.dumps({"id": n, "value": n % 97}).encode() for n in range(size)], kind(address)
        queue.send_bytes(bodies, queue.partitions) if broker == "kafka" else queue.send_bytes(bodies)
        return queue

    def once(command: Command, size: int) -> Measure:
        """A queue can be drained only once, whatever `--repeat` says."""
        if (measure := command.run(bench.folder(), bench.verbose)).answer != size:
            raise BenchError(f"{measure.answer} of {size} messages were done.")
        return measure

    def by_us(*stages: Any) -> Measure:
        queue = filled(count)
        read = stage("read", "read_queue", **queue.config(max_messages=count, group="test"))
        result = f"{{{{stages.{'work' if stages else 'read'}.stats.succeeded}}}}"
        measure = once(ours({"stages": [read, *stages], "result": result}, env=queue.environment), count)
        if left := queue.left():
            raise BenchError(f"{left} messages were not acknowledged.")
        return measure

    def by_hand(function: str, size: int, **options: Any) -> Measure:
        queue = filled(size)
        arguments = (broker, address, queue.name, size)
        return once(call(f"peers.queues:{function}", *arguments, env=queue.environment, **options), size)

    case, sample = f"{count:,} messages from {name}", min(count, _PLAIN_SAMPLE)
    plain = Measure(by_hand("plain", sample, times_itself=True).seconds * count / sample)
    with_call = by_us(*loop(CALL, max_parallel=64))
    note = f"The loop's time is worked out from {sample} messages."
    yield faster(f"{case}, each through a call of 20 ms", with_call, "A plain consumer loop", plain, 30, note)
    us, them = by_us(), by_hand("batched", count)
    met, note = us.seconds <= 2 * them.seconds, "Only ours imports Airflow, for the provider's hook."
    yield row(f"{case}, with no call", us, "The client's batched loop", them, "at most 2x the time", met, note)


def inbox(bench: Bench) -> Iterator[Row]:
    def drained(count: int) -> Measure:
        (drop := bench.folder() / "in").mkdir()
        for number in range(count):
            (drop / f"{number:06}.csv").write_text(f"id,quantity\n{number}a,1\n{number}b,2\n")
        places = {"archive": f"{drop.parent}/done", "quarantine": f"{drop.parent}/bad"}
        read = stage("read", "read_file", path=f"{drop}/*.csv", columns={"quantity": "integer"}, **places)
        measure = ours({"stages": [read], "result": "{{stages.read.stats.succeeded}}"}).run(bench.folder(), False)
        if measure.answer != 2 * count or any(drop.iterdir()):
            raise BenchError("The inbox was not emptied.")
        return measure

    small, large = drained(few := bench.size(1000)), drained(10 * few)
    met = large.seconds <= 12 * small.seconds and (large.mb or 0) <= 1.25 * (small.mb or 0)
    target = "at most 12x the time and 1.25x the memory"
    yield row(f"An inbox of {10 * few:,} small files", large, f"Itself, on {few:,}", small, target, met)


CASES = {**{broker: partial(draining, broker) for broker in _BROKERS}, "inbox": inbox}
