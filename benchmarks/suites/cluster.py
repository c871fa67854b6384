"""A Redis Cluster of three primaries, without replicas, against one node. All share the machine.

Exports are timed as in the export suite, and 256-key lookups as in the lookup suite. Spread is how far a primary's
number of rows lies from the mean, at worst, for the random keys and for keys that are all multiples of 1,024.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import kvexport
from benchmarks.harness import Bench, export_rate, lookup_in, lookup_rate
from benchmarks.results import Result
from benchmarks.suites import export
from benchmarks.workload import MODEL, TABLE
from tests.support.redis import RedisCluster, RedisServer


def run(bench: Bench) -> Iterator[Result]:
    workload = bench.workload
    with bench.checkpoint(workload) as source:

        def to_cluster() -> float:
            with RedisCluster(replicas=False) as cluster:
                return export_rate(workload, source, cluster.url)

        rates: dict[str, list[float]] = bench.interleave(
            {"three": to_cluster, "one": partial(export.ours, bench, workload, source, "redis")}
        )
        yield Result("Export to a cluster", "rows/s", rates["three"], "one node", rates["one"], at_least=0.5)

        with RedisCluster(replicas=False) as cluster, bench.exported("redis", source) as url:
            export_rate(workload, source, cluster.url)
            with kvexport.open_store(cluster.url) as three, kvexport.open_store(url) as one:
                lookups = {"three": lookup_in(three.snapshot(MODEL)), "one": lookup_in(one.snapshot(MODEL))}
                rates = bench.race({name: partial(lookup_rate, workload, get, 256) for name, get in lookups.items()})
            yield Result("256 keys from a cluster", "keys/s", rates["three"], "one node", rates["one"], at_least=0.5)
            yield _spread(cluster, "random keys")

    with RedisCluster(replicas=False) as cluster, kvexport.open_store(cluster.url) as store:
        with store.writer(MODEL) as writer:
            for ids in workload.blocks(np.asarray):
                writer.add_rows(TABLE, 1024 * ids, workload.vectors(ids))
        yield _spread(cluster, "multiples of 1,024")


def _spread(cluster: RedisCluster, keys: str) -> Result:
    rows = np.array([_rows_on(node) for node in cluster.primaries])
    return Result(f"Spread over primaries, {keys}", "%", [100 * float(abs(rows / rows.mean() - 1).max())], at_most=15)


def _rows_on(node: RedisServer) -> int:
    """The fields of its hashes, all but a few of which are rows."""
    with node.client() as client:
        return sum(map(client.hlen, client.scan_iter(_type="hash")))
