"""What the suites share: rounds, checkpoints and stores, and the two releases of kvexport that they run."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TypeVar

import psutil
import redis

import kvexport
from benchmarks import release
from benchmarks.workload import MODEL, Workload, write_checkpoint
from tests.support.redis import RedisServer

ROOT = release.ROOT
BACKENDS = {"lmdb": "LMDB", "rocksdb": "RocksDB", "redis": "Redis"}
TODAY, RELEASE = "kvexport", f"kvexport {release.NUMBER}"  # The two sides. They cannot share a process.
KVEXPORT = (sys.executable, "-m", "kvexport")

Name = TypeVar("Name")
Sample = TypeVar("Sample")
Word = str | int | Path


@dataclass
class Bench:
    """One run. What `checkpoint` and `exported` make lasts until its end, so suites share it and must not change it."""

    rows: int
    repeats: int
    seconds: int
    scratch: Path
    stack: ExitStack
    backends: Mapping[str, str]  # Those of BACKENDS that were asked for.
    _checkpoints: dict[object, Path] = field(default_factory=dict)
    _stores: dict[object, str] = field(default_factory=dict)

    def table(self, dim: int = 64) -> Workload:
        """The widest rows come in smaller numbers, which keeps the table near the main one's size."""
        return Workload(self.rows // (10 if dim == 768 else 1), dim)

    def interleave(
        self, contenders: Mapping[Name, Callable[[], Sample]], once: Collection[Name] = ()
    ) -> dict[Name, list[Sample]]:
        """Everyone in turn, round after round, so that a slow minute falls on all. Those in `once` run only once."""
        samples: dict[Name, list[Sample]] = {name: [] for name in contenders}
        for number in range(self.repeats):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                if number == 0 or name not in once:
                    os.sync()  # Nobody waits for what the last one left unwritten.
                    samples[name].append(contenders[name]())
        return samples

    @contextmanager
    def directory(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name)

    @contextmanager
    def store(self, backend: str) -> Iterator[str]:
        """The URL of an empty store. Redis is a new server on loopback, without persistence."""
        if backend == "redis":
            with RedisServer() as server:
                yield server.url
        else:
            with self.directory() as directory:
                yield f"{backend}://{directory}"

    def checkpoint(self, *tables: Workload) -> Path:
        if tables not in self._checkpoints:
            self._checkpoints[tables] = write_checkpoint(self.stack.enter_context(self.directory()), *tables)
        return self._checkpoints[tables]

    def exported(self, backend: str, *tables: Workload, side: str = TODAY) -> str:
        if (backend, tables, side) not in self._stores:
            url = self.stack.enter_context(self.store(backend))
            execute(*export_command(self.checkpoint(*tables), url), side=side)
            self._stores[backend, tables, side] = url
        return self._stores[backend, tables, side]


def environment(side: str) -> dict[str, str]:
    return os.environ | ({"PYTHONPATH": str(release.unpacked())} if side == RELEASE else {})


def execute(*command: Word, side: str = TODAY, cwd: Path = ROOT) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment(side), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def timed(*command: Word, side: str = TODAY) -> float:
    started = time.perf_counter()
    execute(*command, side=side)
    return time.perf_counter() - started


def page_in(source: Path) -> None:
    """Some virtual machines drop files from the page cache after an idle minute."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def export_command(source: Path, url: str, *flags: Word) -> list[str]:
    return list(map(str, (*KVEXPORT, "export", source, "--store", url, "--model", MODEL, *flags)))


def check_export(workload: Workload, url: str, tolerance: float = 0) -> None:
    with kvexport.open_store(url) as store:
        snapshot = store.snapshot(MODEL)
        (table,) = snapshot.tables  # Each format names it in its own way.
        workload.check_sample(lambda keys: snapshot.lookup(table, keys).vectors, tolerance)


def watched_export(
    bench: Bench, workload: Workload, source: Path, *flags: Word, backend: str = "lmdb", side: str = TODAY
) -> tuple[float, float]:
    """Rows a second, and the peak in MiB of the summed RSS of the export's processes, sampled every 20 ms."""
    os.sync()
    page_in(source)
    with bench.store(backend) as url, TemporaryFile("w+") as log:
        peak, started = 0, time.perf_counter()
        with psutil.Popen(
            export_command(source, url, *flags), env=environment(side), stdout=log, stderr=log
        ) as process:
            while process.poll() is None:
                try:
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
                except psutil.NoSuchProcess:
                    continue
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"the export of {source} failed:\n{log.read()}")
        check_export(workload, url)
    return workload.rows / seconds, peak / 2**20


def path_of(url: str) -> str:
    return url.partition("://")[2]


def used_bytes(url: str) -> int:
    """Redis's `used_memory`, or the disk blocks under a directory."""
    if url.startswith("redis:"):
        with redis.Redis.from_url(url) as client:
            return int(client.info("memory")["used_memory"])
    return sum(512 * path.stat().st_blocks for path in Path(path_of(url)).rglob("*"))
