"""A ranking request over HTTP: 26 tables of width 32, half with 200 keys and half with one.

Each table has a twentieth of the main table's rows. Each release serves the store that it exported, with one worker.
Requests are msgpack, of fresh random keys, and come one at a time. CPU is the HTTP server's, without Redis's own. For
the distant Redis, a proxy on loopback adds 1 ms to each round trip; the suite measures how much it really adds.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import redis

from benchmarks.harness import RELEASE, Bench
from benchmarks.load import Traffic, costs
from benchmarks.results import Result, Table, typical
from benchmarks.servers import Server, delayed, serving
from benchmarks.workload import Workload
from tests.support.redis import wait_until

DISTANT = "Redis, 1 ms away"
_MEMORY = "Redis, all rows in the memory tier"
_TARGETS = {"LMDB": 3, "Redis": 2}


def request(rows: int) -> dict[Workload, int]:
    """The tables, and the keys that a request asks of each."""
    return {Workload(rows, 32, f"table{number}", number * rows): 200 if number % 2 else 1 for number in range(26)}


def run(bench: Bench) -> Iterator[Result | Table]:
    traffic = Traffic(request(bench.rows // 20))
    with ExitStack() as stack:
        servers = {}
        for backend, name in bench.backends.items():
            servers[name] = stack.enter_context(serving(bench.exported(backend, *traffic.keys)))
            if name in _TARGETS:
                url = bench.exported(backend, *traffic.keys, side=RELEASE)
                servers[f"{name}, {RELEASE}"] = stack.enter_context(serving(url, side=RELEASE))
        if "redis" in bench.backends:
            near = bench.exported("redis", *traffic.keys)
            far = stack.enter_context(delayed(near))
            yield Result("Added by the proxy", "ms", [_round_trip(far) - _round_trip(near)])
            servers[DISTANT] = stack.enter_context(serving(far))
            cache_mb = 64 + 2 * sum(table.payload for table in traffic.keys) // 2**20
            servers[_MEMORY] = stack.enter_context(serving(near, "--cache-mb", cache_mb))
            wait_until(lambda: _all_hits(bench, traffic, servers[_MEMORY]), "the memory tier to load")
        cpu, latency = costs(bench, {name: (traffic, server) for name, server in servers.items()})

    for name, target in _TARGETS.items():
        if name in cpu:
            against = RELEASE, cpu[f"{name}, {RELEASE}"]
            yield Result(f"Server CPU, {name}", "ms", cpu[name], *against, at_least=target, inverse=True)
    rows = [[name, typical(cpu[name]), typical(latency[name])] for name in cpu if RELEASE not in name]
    yield Table(["Store", "Server CPU, ms", "Latency, ms"], rows)


def _all_hits(bench: Bench, traffic: Traffic, server: Server) -> bool:
    before = server.metric("cache_misses_total")
    traffic.cost(bench, server)
    return server.metric("cache_misses_total") == before


def _round_trip(url: str) -> float:
    def ping() -> float:
        started = time.perf_counter()
        client.ping()
        return 1000 * (time.perf_counter() - started)

    with redis.Redis.from_url(url) as client:
        return median(ping() for _ in range(200))
