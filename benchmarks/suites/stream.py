"""What a stream costs, and lookups under it.

The main table's rows are shared by 26 tables of width 32. A push has a two-hundredth as many rows, all different, with
ids by Zipf's law. On LMDB, both releases first commit pushes one after another. At 2M rows today's goes on for 1,200
of them, which is 20 minutes at one a second, and is then compared in turns with a store that is new.

Under lookups there is a push each second. The first half keeps every version. Then comes a full export of a step that
is a tenth of the time old, and from there on the stream keeps the versions of the last twentieth of the time. Ranking
requests go in turn to four servers: with and without a memory tier for a tenth of the rows, on the streamed store and
on one at rest. Every answer is checked, and in the end every row's step.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from statistics import mean, median

import numpy as np

import kvexport
from benchmarks import trainer
from benchmarks.harness import RELEASE, ROOT, TODAY, Bench, execute, export_command, used_bytes
from benchmarks.load import Traffic
from benchmarks.results import Result, Table, figure
from benchmarks.servers import Server, serving
from benchmarks.workload import MODEL, WrongAnswerError

_TRAINER = (sys.executable, "-m", "benchmarks.trainer")
Samples = dict[str, list[float]]


def run(bench: Bench) -> Iterator[Result | Table]:
    if "lmdb" in bench.backends:
        yield from _commits(bench)
        yield from _many_tables(bench)
    columns = {}
    for backend, name in bench.backends.items():
        results = list(_results(bench, _measure(bench, backend, max(10, bench.rows // 100_000))))
        columns[name] = {result.measure: figure(result.value) for result in results}
        for result in results:
            result.measure += f", {name}"
        yield from results
    measures = next(iter(columns.values()))
    yield Table(["Of a stream", *columns], [[one, *(column[one] for column in columns.values())] for one in measures])


def _trained(kind: str, url: str, *numbers: int, side: str = TODAY) -> list[dict[str, float]]:
    return list(map(json.loads, execute(*_TRAINER, kind, url, *numbers, side=side).splitlines()))


def _commits(bench: Bench) -> Iterator[Result]:
    def milliseconds(url: str, side: str, count: int = 40) -> float:
        return 1000 * median(push["commit"] for push in _trained("commits", url, bench.rows, count, side=side))

    with ExitStack() as stack:
        sides, contenders = {"new": TODAY, "old": TODAY, RELEASE: RELEASE}, {}
        for name, side in sides.items():
            url = stack.enter_context(bench.store("lmdb"))
            source = bench.checkpoint(*trainer.tables(bench.rows))
            execute(*export_command(source, url, "--run", trainer.RUN, "--step", 0), side=side)
            contenders[name] = partial(milliseconds, url, side)
        contenders["old"](max(1, bench.rows * 3 // 5000))
        costs = bench.interleave(contenders)
    yield Result("A commit", "ms", costs["new"], RELEASE, costs[RELEASE], at_least=2, inverse=True)
    yield Result("A commit after 20 minutes' worth", "ms", costs["old"], "at first", costs["new"], at_most=1.1)


def _many_tables(bench: Bench) -> Iterator[Result]:
    def wide(tables: int, side: str = TODAY) -> dict[str, float]:
        with bench.store("lmdb") as url:
            return _trained("wide", url, tables, side=side)[0]

    tables = min(260, bench.rows // 1000)
    ours, theirs, more = wide(tables), wide(tables, RELEASE), wide(10 * tables)
    yield Result(f"A commit of one row on {tables} tables stores", "KiB", [ours["stored"] / 1024], at_most=16)
    yield Result("The same", "KiB", [ours["stored"] / 1024], RELEASE, [theirs["stored"] / 1024], inverse=True)
    seconds = [ours["catching up"]]
    yield Result(f"Catching up {tables} tables", "s", seconds, RELEASE, [theirs["catching up"]], inverse=True)
    yield Result("Catching up ten times as many", "s", [more["catching up"]], "those", seconds, at_most=12)


def _measure(bench: Bench, backend: str, seconds: int) -> Samples:
    tables, samples = trainer.tables(bench.rows), defaultdict[str, list[float]](list)
    source, traffic = bench.checkpoint(*tables), Traffic({t: 200 if n % 2 else 1 for n, t in enumerate(tables)})
    with ExitStack() as stack:
        url, resting = stack.enter_context(bench.store(backend)), bench.exported(backend, *tables)
        execute(*export_command(source, url, "--run", trainer.RUN, "--step", 0))
        tier = "--cache-mb", sum(table.payload for table in tables) / 10 / 2**20
        starts = {"streamed": (url,), "at rest": (resting,), "tier": (url, *tier), "tier at rest": (resting, *tier)}
        servers = {name: stack.enter_context(serving(*start)) for name, start in starts.items()}
        for server in servers.values():
            _round(bench, traffic, server)
        at_first = used_bytes(url)

        command = map(str, (*_TRAINER, "stream", url, bench.rows, seconds, servers["streamed"].port))
        training = stack.enter_context(subprocess.Popen(list(command), cwd=ROOT, stdout=subprocess.PIPE, text=True))
        stack.callback(training.kill)
        threads, full_step = stack.enter_context(ThreadPoolExecutor(2)), seconds * 2 // 5
        pushes = threads.submit(lambda: [json.loads(line) for line in training.stdout or ()])

        def export_in_the_middle() -> None:
            with kvexport.open_store(url) as store:
                while (step := store.history(MODEL).versions[-1].step or 0) < seconds // 2 and training.poll() is None:
                    time.sleep(0.5)
            samples["grown"] = [step, _size(url) - at_first]
            execute(*export_command(source, url, "--run", trainer.RUN, "--step", full_step))

        exported = threads.submit(export_in_the_middle)
        try:
            while training.poll() is None:
                _sample(bench, traffic, servers, samples)
        finally:
            training.kill()
        exported.result()
        if len(pushes.result()) != seconds:
            raise RuntimeError(f"the trainer ended after {len(pushes.result())} of {seconds} pushes")
        for push in pushes.result():
            for measure, value in push.items():
                samples[measure].append(value)
        _check_steps(bench, url, range(full_step + 1, seconds + 1))
    return samples


def _sample(bench: Bench, traffic: Traffic, servers: dict[str, Server], samples: Samples) -> None:
    for name, server in servers.items():
        rate, hit_rate = _round(bench, traffic, server)
        samples[name].append(hit_rate if "tier" in name else rate)


def _round(bench: Bench, traffic: Traffic, server: Server) -> tuple[float, float]:
    """Requests a second over one connection, stalls included, and the share of keys that the memory tier had."""

    def counts() -> np.ndarray:
        has_tier = "--cache-mb" in server.process.cmdline()
        return np.array([server.metric(f"cache_{kind}_total") if has_tier else 0 for kind in ("hits", "misses")])

    before, cost = counts(), traffic.cost(bench, server)
    hits, misses = counts() - before
    return 1000 / cost.mean_latency, float(hits / max(1, hits + misses))


def _size(url: str) -> int:
    while True:
        with suppress(FileNotFoundError):  # The stream removed a file meanwhile.
            return used_bytes(url)


def _check_steps(bench: Bench, url: str, steps: range) -> None:
    with kvexport.open_store(url) as store:
        for table in trainer.tables(bench.rows):
            ids = np.arange(table.rows)
            expected = table.vectors(ids)
            for step in steps:
                expected[table.touched(step, trainer.rows_a_table(bench.rows)), 0] = step
            if not np.array_equal(store.snapshot(MODEL).lookup(table.name, table.keys(ids)).vectors, expected):
                raise WrongAnswerError(f"{table.name} is not the full export with the later steps over it")


def _results(bench: Bench, samples: Samples) -> Iterator[Result]:
    def of(measure: str, scale: float = 1) -> list[float]:
        return [scale * value for value in samples[measure]]

    served = of("served", scale=1000)
    yield Result("A commit under lookups, ms", "ms", of("commit", scale=1000))
    yield Result("Training waits for its calls, ms", "ms", of("stall", scale=1000))
    yield Result("From flush to served, p50 in ms", "ms", served)
    yield Result("From flush to served, p99 in ms", "ms", [float(np.percentile(served, 99))], at_most=500)
    rates = [mean(of("streamed"))], "at rest", [mean(of("at rest"))]
    yield Result("Lookups, against those at rest", "requests/s", *rates, at_least=0.8)
    hit_rates = [mean(of("tier"))], "at rest", [mean(of("tier at rest"))]
    yield Result("The memory tier's hit rate, against that at rest", "", *hit_rates, at_least=0.95)
    pushes, grown = samples["grown"]
    carried = pushes * 26 * trainer.rows_a_table(bench.rows) * (8 + 4 * 32)
    yield Result("Growth, against the rows carried", "MB", [grown / 1e6], "carried", [carried / 1e6], at_most=2)
