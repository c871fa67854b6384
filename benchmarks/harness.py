"""What the suites share: rounds, scratch space, empty stores, and timed exports and lookups."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import psutil
import redis

import kvexport
from benchmarks.workload import MODEL, TABLE, Lookup, Workload
from kvexport.dtypes import Array
from tests.support.redis import RedisServer

ROOT = Path(__file__).parent.parent
KVEXPORT = Path(sys.executable).with_name("kvexport")
BACKENDS = {"lmdb": "LMDB", "rocksdb": "RocksDB", "redis": "Redis"}
LOOKUP_KEYS = 512

Sample = TypeVar("Sample")
Word = str | int | Path


@dataclass(frozen=True)
class Bench:
    rows: int
    repeats: int
    seconds: int
    scratch: Path

    @property
    def workload(self) -> Workload:
        return Workload(self.rows)

    def interleave(
        self, contenders: Mapping[str, Callable[[], Sample]], once: Collection[str] = ()
    ) -> dict[str, list[Sample]]:
        """Everyone in turn, round after round, so that a slow minute falls on all. Those in `once` run only once."""
        samples: dict[str, list[Sample]] = {name: [] for name in contenders}
        for number in range(self.repeats):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                if number == 0 or name not in once:
                    os.sync()  # Nobody waits for what the last one left unwritten.
                    samples[name].append(contenders[name]())
        return samples

    def race(self, contenders: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
        """Like `interleave`, after a round of warming up that does not count."""
        for contender in contenders.values():
            contender()
        return self.interleave(contenders)

    @contextmanager
    def directory(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name)

    @contextmanager
    def checkpoint(self, workload: Workload) -> Iterator[Path]:
        with self.directory() as directory:
            yield workload.write(directory)

    @contextmanager
    def store(self, backend: str) -> Iterator[str]:
        """The URL of an empty store. Redis is a new server on loopback, without persistence."""
        if backend == "redis":
            with RedisServer() as server:
                yield server.url
        else:
            with self.directory() as directory:
                yield f"{backend}://{directory}"

    @contextmanager
    def exported(self, backend: str, source: Path) -> Iterator[str]:
        with self.store(backend) as url:
            execute(*export_command(source, url))
            yield url


def execute(*command: Word, cwd: Path = ROOT) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def page_in(source: Path) -> None:
    """Some virtual machines drop files from the page cache after an idle minute."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def export_command(source: Path, url: str, *flags: Word) -> list[str]:
    return list(map(str, (KVEXPORT, "export", source, "--store", url, "--model", MODEL, *flags)))


def export_rate(workload: Workload, source: Path, url: str) -> float:
    """Rows a second of the whole process, with default settings."""
    page_in(source)
    seconds = timed(execute, *export_command(source, url))
    check_export(workload, url)
    return workload.rows / seconds


def check_export(workload: Workload, url: str, tolerance: float = 0) -> None:
    with kvexport.open_store(url) as store:
        snapshot = store.snapshot(MODEL)
        (table,) = snapshot.tables  # Each format names it in its own way.
        workload.check_sample(lambda keys: snapshot.lookup(table, keys).vectors, tolerance)


def watched_export(workload: Workload, source: Path, url: str) -> tuple[float, float]:
    """Seconds, and the peak in MiB of the summed RSS of all the export's processes, sampled every 20 ms."""
    page_in(source)
    peak, started = 0, time.perf_counter()
    with psutil.Popen(export_command(source, url), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise RuntimeError(f"the export of {source} failed:\n{process.stderr.read().decode()}")
    check_export(workload, url)
    return seconds, peak / 2**20


def lookup_in(snapshot: kvexport.Snapshot) -> Lookup:
    snapshot.preload()
    return lambda keys: snapshot.lookup(TABLE, keys).vectors


def lookup_rate(
    workload: Workload, lookup: Lookup, batch: int = LOOKUP_KEYS, draw: Callable[..., Array] = Workload.uniform
) -> float:
    """Keys a second, over a tenth as many fresh random keys as there are rows. Answers are checked off the clock."""
    batches = draw(workload, max(20, workload.rows // 10 // batch), batch)
    seconds = 0.0
    for ids in batches:
        keys = workload.keys(ids)
        started = time.perf_counter()
        vectors = lookup(keys)
        seconds += time.perf_counter() - started
        workload.check(ids, vectors)
    return batches.size / seconds


def path_of(url: str) -> str:
    return url.partition("://")[2]


def used_bytes(url: str) -> int:
    """Redis's `used_memory`, or the disk blocks under a directory."""
    if url.startswith("redis:"):
        with redis.Redis.from_url(url) as client:
            return int(client.info("memory")["used_memory"])
    return sum(512 * path.stat().st_blocks for path in Path(path_of(url)).rglob("*"))
