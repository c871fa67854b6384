"""HTTP load: one request after another, or many at a set pace. Every reply is checked, once the load is over."""

import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import mean, median
from typing import BinaryIO, NamedTuple

import msgpack
import numpy as np
import orjson

from benchmarks.harness import Bench
from benchmarks.servers import Server
from benchmarks.workload import MODEL, Array, Workload, WrongAnswerError
from tests.support.redis import HOST

_CONNECTIONS = 8
_SERIAL_REQUESTS = 500
_PACED_REQUESTS = 5000  # Different ones; a longer load starts over.

Tables = Mapping[str, Array]


class Wire(NamedTuple):
    """How a server is asked. One that cannot take a whole request in one call is given several, in turn."""

    path: str
    media_type: str
    encode: Callable[[Tables], list[bytes]]  # Each table's keys to the calls' bodies.
    decode: Callable[[bytes], Tables]  # A reply's body to each table's numbers, in any shape.

    def calls(self, keys: Tables) -> list[bytes]:
        headers = f"Host: {HOST}\r\nContent-Type: {self.media_type}\r\nAccept: {self.media_type}"
        head = f"POST {self.path} HTTP/1.1\r\n{headers}\r\n".encode()
        return [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body) for body in self.encode(keys)]


JSON = Wire(
    f"/v1/models/{MODEL}/lookup",
    "application/json",
    lambda keys: [json.dumps({"tables": {name: {"keys": keys[name].tolist()} for name in keys}}).encode()],
    lambda reply: {name: np.array(rows["vectors"], "f4") for name, rows in orjson.loads(reply)["tables"].items()},
)
MSGPACK = Wire(
    JSON.path,
    "application/msgpack",
    lambda keys: [msgpack.packb({"tables": {name: {"keys": keys[name].astype("<i8").tobytes()} for name in keys}})],
    lambda reply: {
        name: np.frombuffer(rows["vectors"], "<f4") for name, rows in msgpack.unpackb(reply)["tables"].items()
    },
)


class Cost(NamedTuple):
    """Of one request, in milliseconds."""

    cpu: float  # The server's mean.
    latency: float  # The median.
    mean_latency: float


@dataclass(frozen=True)
class Traffic:
    """Requests for so many uniformly random keys of each table."""

    keys: Mapping[Workload, int]
    wire: Wire = MSGPACK

    def cost(self, bench: Bench, server: Server) -> Cost:
        """Over one connection: new requests, 500 of them or until the time is up."""
        requests, latencies, replies = self._requests(_SERIAL_REQUESTS), [], []
        with _connect(server) as send:
            cpu, deadline = server.cpu_seconds(), time.perf_counter() + bench.seconds
            for _, calls in requests:
                if (started := time.perf_counter()) > deadline:
                    break
                replies.append(list(map(send, calls)))
                latencies.append(time.perf_counter() - started)
            cpu = server.cpu_seconds() - cpu
        for (ids, _), bodies in zip(requests, replies, strict=False):
            self._check(list(self.keys), ids, bodies)
        return Cost(1000 * cpu / len(replies), 1000 * median(latencies), 1000 * mean(latencies))

    def paced(
        self, server: Server, rate: float, during: Callable[[], object], versions: Mapping[int, Sequence[Workload]]
    ) -> tuple[Array, set[int]]:
        """The latencies in milliseconds and the versions that answered, at a steady `rate` while `during` runs.

        Each request is timed from when it was due, so a stall counts against every request that it holds up.
        """
        requests, latencies, replies = self._requests(_PACED_REQUESTS), [], []
        started, ended = time.perf_counter() + 0.1, float("inf")  # Everyone has connected by then.

        def keep_sending(first: int) -> None:
            with _connect(server) as send:
                for number in count(first, _CONNECTIONS):
                    if (due := started + number / rate) > ended:
                        return
                    ids, (call,) = requests[number % len(requests)]
                    time.sleep(max(0, due - time.perf_counter()))
                    replies.append((ids, send(call)))
                    latencies.append(time.perf_counter() - due)

        with ThreadPoolExecutor(_CONNECTIONS) as threads:
            senders = [threads.submit(keep_sending, first) for first in range(_CONNECTIONS)]
            try:
                time.sleep(0.2)
                during()
            finally:
                ended = time.perf_counter()
            for sender in senders:
                sender.result()
        numbers = [msgpack.unpackb(body)["version"] for _, body in replies]
        for number, (ids, body) in zip(numbers, replies, strict=True):
            self._check(versions[number], ids, [body])
        return 1000 * np.array(latencies), set(numbers)

    def _requests(self, number: int) -> list[tuple[Tables, list[bytes]]]:
        """For each, the row numbers that it asks for, and its calls."""
        draws = [{table.name: table.draw(keys) for table, keys in self.keys.items()} for _ in range(number)]
        return [(ids, self.wire.calls({t.name: t.keys(ids[t.name]) for t in self.keys})) for ids in draws]

    def _check(self, tables: Sequence[Workload], ids: Tables, bodies: Sequence[bytes]) -> None:
        vectors = {name: rows for body in bodies for name, rows in self.wire.decode(body).items()}
        for table in tables:
            table.check(ids[table.name], vectors[table.name].reshape(-1, table.dim))


def costs(bench: Bench, cases: Mapping[str, tuple[Traffic, Server]]) -> tuple[dict[str, list[float]], ...]:
    """Each case's CPU, and its latency, in the rounds that follow one of warming up."""
    contenders = {name: partial(traffic.cost, bench, server) for name, (traffic, server) in cases.items()}
    for contender in contenders.values():
        contender()
    rounds = bench.interleave(contenders)
    cpu = {name: [cost.cpu for cost in rounds[name]] for name in cases}
    return cpu, {name: [cost.latency for cost in rounds[name]] for name in cases}


@contextmanager
def _connect(server: Server) -> Iterator[Callable[[bytes], bytes]]:
    """A plain socket, since an HTTP client's own work would be much of the latency."""

    def send(call: bytes) -> bytes:
        connection.sendall(call)
        return _read_reply(replies)

    with socket.create_connection((HOST, server.port), timeout=60) as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield send


def _read_reply(replies: BinaryIO) -> bytes:
    status, length = replies.readline(), 0
    while header := replies.readline().strip().lower():
        if header.startswith(b"content-length:"):
            length = int(header.partition(b":")[2])
    body = replies.read(length)
    if not status.startswith(b"HTTP/1.1 200"):
        raise WrongAnswerError(f"the server answered {status!r}: {body!r:.200}")
    return body
