"""Export speed at widths 64 and 768, under unsorted random int64 keys, from a DeepRec checkpoint.

Everyone is timed as a whole process, with default settings, reading the checkpoint from the page cache. Every run has
an empty store, ends with its data on disk (Redis has no persistence for anyone), and has 2,000 random rows read back.
The synced copy is `dd` of the checkpoint's data file. At width 64 the per-row script, which is slow, runs once.
"""

import sys
from collections.abc import Iterator
from functools import partial

import redis

from benchmarks.harness import BACKENDS, RELEASE, TODAY, Bench, check_export, export_command, page_in, timed
from benchmarks.peers import drivers
from benchmarks.results import Result, Table, typical
from benchmarks.workload import Workload

_SCRIPT, _COPY = "per-row script", "synced copy"
_TARGETS = {  # By width, store and peer.
    64: {
        "lmdb": {RELEASE: 1.7, _COPY: 0.5, _SCRIPT: None},
        "rocksdb": {RELEASE: 1.3, _SCRIPT: None},
        "redis": {RELEASE: 1.2, _SCRIPT: None},
    },
    768: {backend: {_SCRIPT: 1} for backend in BACKENDS},
}


def run(bench: Bench) -> Iterator[Result | Table]:
    rows = []
    for dim, stores in _TARGETS.items():
        workload = bench.table(dim)
        bench.checkpoint(workload)  # Now, so that it is on disk before anyone is timed.
        for backend, name in bench.backends.items():
            everyone = {
                TODAY: partial(export_rate, bench, workload, backend),
                RELEASE: partial(export_rate, bench, workload, backend, RELEASE),
                _COPY: partial(_copy_rate, bench, workload),
                _SCRIPT: partial(_script_rate, bench, workload, backend),
            }
            contenders = {who: everyone[who] for who in (TODAY, *stores[backend])}
            rates = bench.interleave(contenders, once=[_SCRIPT] if dim == 64 else [])
            for peer, target in stores[backend].items():
                measure, against = f"Export to {name}, width {dim}", (peer, rates[peer])
                yield Result(measure, "rows/s", rates[TODAY], *against, at_least=target, headline=peer == _SCRIPT)
            seconds = [typical([workload.rows / rate for rate in rates[who]]) for who in (TODAY, _SCRIPT)]
            rows.append([f"{workload.rows:,} x {dim}", name, *seconds])
    yield Table(["Rows x width", "Store", "kvexport, s", "Script, s"], rows)


def export_rate(bench: Bench, workload: Workload, backend: str, side: str = TODAY) -> float:
    page_in(source := bench.checkpoint(workload))
    with bench.store(backend) as url:
        seconds = timed(*export_command(source, url), side=side)
        check_export(workload, url)
    return workload.rows / seconds


def _copy_rate(bench: Bench, workload: Workload) -> float:
    (data,) = bench.checkpoint(workload).glob("*.data-*")
    page_in(data)
    with bench.directory() as directory:
        return workload.rows / timed("dd", f"if={data}", f"of={directory / 'copy'}", "bs=1M", "conv=fsync")


def _script_rate(bench: Bench, workload: Workload, backend: str) -> float:
    page_in(source := bench.checkpoint(workload))
    with bench.store(backend) as url:
        seconds = timed(sys.executable, "-m", "benchmarks.peers.per_row", source, url)
        if backend == "redis":
            with redis.Redis.from_url(url) as client:
                workload.check_sample(drivers.as_lookup(client.mget))
        else:
            with drivers.reader(url) as lookup:
                workload.check_sample(lookup)
    return workload.rows / seconds
