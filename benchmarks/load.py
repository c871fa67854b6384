"""HTTP load over eight connections: as much as a server takes, from wrk, or at a set pace."""

import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgpack
import numpy as np

from benchmarks.harness import Bench, execute
from benchmarks.servers import MSGPACK, Wire
from benchmarks.workload import Workload, WrongAnswerError
from kvexport.dtypes import Array
from tests.support.redis import HOST

CONNECTIONS = 8
_MOST_BODIES = 50_000
_CHECK_EVERY = 50


@dataclass(frozen=True)
class Traffic:
    workload: Workload
    keys: int = 256  # In one request.
    wire: Wire = MSGPACK
    draw: Callable[..., Array] = Workload.uniform

    def requests(self) -> tuple[Array, list[bytes]]:
        """Row numbers and their requests: new ones at each call, with up to as many keys in all as there are rows."""
        ids = self.draw(self.workload, min(max(100, self.workload.rows // self.keys), _MOST_BODIES), self.keys)
        return ids, list(map(self.wire.request, self.workload.keys(ids)))

    def rate(self, bench: Bench, port: int) -> float:
        """Requests a second under wrk. One reply is checked first; any error status or lost connection is fatal."""
        ids, requests = self.requests()
        self.workload.check(ids[0], self.wire.lookup(port)(self.workload.keys(ids[0])))
        file, script = bench.scratch / "requests", Path(__file__).with_name("requests.lua")
        file.write_bytes(b"".join(b"%d\n%b" % (len(request), request) for request in requests))
        flags = ("-t1", f"-c{CONNECTIONS}", f"-d{bench.seconds}s", "--timeout", "60s", "-s", script)
        output = execute("wrk", *flags, f"http://{HOST}:{port}", "--", file)
        replies, microseconds, failures = map(int, output.split()[-3:])
        if failures or not replies:
            raise WrongAnswerError(f"{failures} requests failed, with {replies} replies:\n{output}")
        # wrk hangs up on its last requests. This one waits behind them, so that the next contender does not.
        self.wire.lookup(port)(self.workload.keys(ids[0]))
        return 1e6 * replies / microseconds

    def p99(self, port: int, rate: float, during: Callable[[], object], versions: Sequence[Workload] = ()) -> float:
        """Milliseconds, with requests due at a steady `rate` for as long as `during` runs.

        Each is timed from when it was due, so a stall counts against every request that it holds up. Every status is
        checked, and one reply in fifty: against `versions[number - 1]`, if the versions' rows differ.
        """
        ids, requests = self.requests()
        latencies, kept, started, ended = [], [], time.perf_counter(), float("inf")

        def send(first: int) -> None:
            with socket.create_connection((HOST, port), timeout=60) as connection, connection.makefile("rb") as replies:
                for number in count(first, CONNECTIONS):
                    if (due := started + number / rate) > ended:
                        return
                    time.sleep(max(0, due - time.perf_counter()))
                    connection.sendall(requests[number % len(requests)])
                    reply = _read_reply(replies)
                    latencies.append(time.perf_counter() - due)
                    if number % _CHECK_EVERY == 0:
                        kept.append((ids[number % len(requests)], reply))

        with ThreadPoolExecutor(CONNECTIONS) as threads:
            senders = [threads.submit(send, first) for first in range(CONNECTIONS)]
            try:
                during()
            finally:
                ended = time.perf_counter()
            for sender in senders:
                sender.result()
        for asked, reply in kept:
            expected = versions[msgpack.unpackb(reply)["version"] - 1] if versions else self.workload
            expected.check(asked, self.wire.decode(reply).reshape(len(asked), -1))
        return 1000 * float(np.percentile(latencies, 99))


def _read_reply(replies: BinaryIO) -> bytes:
    status, length = replies.readline(), 0
    while header := replies.readline().strip().lower():
        if header.startswith(b"content-length:"):
            length = int(header.partition(b":")[2])
    body = replies.read(length)
    if not status.startswith(b"HTTP/1.1 200"):
        raise WrongAnswerError(f"the server answered {status!r}: {body!r:.200}")
    return body
