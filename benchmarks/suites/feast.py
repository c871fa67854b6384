"""Against Feast on Redis: `materialize`, and its feature server. The first run installs Feast under .tools/.

Feast loads a tenth of the rows, once, from Parquet, and only its `materialize` call is timed. kvexport is timed as a
whole process on all the rows. For HTTP, that same tenth is exported to the Redis that Feast filled, and the two servers
are loaded as in the http suite. Feast speaks only JSON. 2,000 random rows are read back through each server.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, execute, export_command, used_bytes
from benchmarks.load import Traffic
from benchmarks.peers import feast
from benchmarks.results import Result
from benchmarks.servers import JSON, MSGPACK, serving
from benchmarks.suites import export
from benchmarks.workload import Workload

_TARGETS = {(256, "msgpack"): 30, (256, "JSON"): 15, (1, "msgpack"): 10, (1, "JSON"): 10}


def run(bench: Bench) -> Iterator[Result]:
    feast.install()
    tenth = Workload(bench.rows // 10)
    with bench.store("redis") as url, bench.directory() as repository:
        empty = used_bytes(url)
        with bench.checkpoint(bench.workload) as source:
            to_redis = partial(export.ours, bench, bench.workload, source, "redis")
            rates: dict[str, list[float]] = bench.interleave(
                {"ours": to_redis, "theirs": lambda: tenth.rows / feast.materialize(tenth, repository, url)},
                once=["theirs"],
            )
        filled = used_bytes(url)
        with bench.checkpoint(tenth) as source:
            execute(*export_command(source, url))
        ours, theirs = (used_bytes(url) - filled) / tenth.rows, (filled - empty) / tenth.rows

        with serving(url) as our_port, feast.serving(repository) as their_port:
            tenth.check_sample(MSGPACK.lookup(our_port))
            tenth.check_sample(feast.WIRE.lookup(their_port))
            yield _result("Export to Redis", "rows/s", rates["ours"], rates["theirs"], 100)
            yield Result("Space, Redis", "bytes/row", [ours], feast.NAME, [theirs])
            yield from _http(bench, tenth, our_port, their_port)


def _http(bench: Bench, workload: Workload, our_port: int, their_port: int) -> Iterator[Result]:
    servers = {"msgpack": (MSGPACK, our_port), "JSON": (JSON, our_port), "theirs": (feast.WIRE, their_port)}
    for keys, label in ((256, "256 keys"), (1, "1 key")):
        rates = bench.interleave(
            {name: partial(Traffic(workload, keys, wire).rate, bench, port) for name, (wire, port) in servers.items()}
        )
        for name in ("msgpack", "JSON"):
            measure = f"HTTP, {label} from Redis, {name}"
            yield _result(measure, "requests/s", rates[name], rates["theirs"], _TARGETS[keys, name])


def _result(measure: str, unit: str, ours: list[float], theirs: list[float], target: float) -> Result:
    return Result(measure, unit, ours, feast.NAME, theirs, at_least=target, headline=True)
