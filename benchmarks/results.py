"""Results and their targets, kept as JSON and shown as Markdown."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

import msgspec
import psutil

from benchmarks.harness import execute
from benchmarks.suites import SUITES

_PACKAGES = ("kvexport", "numpy", "lmdb", "rocksdict", "redis", "fastapi", "uvicorn", "lmdb-embeddings")


class Result(msgspec.Struct, omit_defaults=True):
    """A sample from each round. The target is for the ratio of the medians or, with nothing `against` it, for ours."""

    measure: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None
    headline: bool = False  # It goes into the chart.

    @property
    def value(self) -> float:
        return median(self.ours) / (median(self.theirs) if self.against else 1)

    @property
    def target(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def verdict(self) -> str:
        low = self.at_least is not None and self.value < self.at_least
        high = self.at_most is not None and self.value > self.at_most
        return "MISSED" if low or high else "met" if self.target else ""

    def cells(self) -> list[str]:
        theirs, ratio = (figure(median(self.theirs)), figure(self.value)) if self.against else ("", "")
        ours = f"{figure(median(self.ours))} {self.unit}"
        return [self.measure, ours, self.against, theirs, ratio, self.target, self.verdict]

    def __str__(self) -> str:
        measure, ours, against, theirs, ratio, target, verdict = self.cells()
        comparison = f" / {theirs} ({against}) = {ratio}" if against else ""
        return f"{measure}: {ours}{comparison}" + (f"  [{target}: {verdict}]" if target else "")


class Run(msgspec.Struct):
    options: str
    machine: str
    results: list[Result]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def load(out: Path) -> dict[str, Run]:
    file = out / "results.json"
    runs = msgspec.json.decode(file.read_bytes(), type=dict[str, Run]) if file.exists() else {}
    return {name: runs[name] for name in SUITES if name in runs}


def save(out: Path, suite: str, options: str, results: list[Result]) -> None:
    runs = load(out) | {suite: Run(options, _machine(), results)}
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(runs)))
    machines = "\n\n".join(dict.fromkeys(run.machine for run in runs.values()))
    tables = [_table(name, run) for name, run in load(out).items()]
    (out / "results.md").write_text("\n\n".join(["# Benchmark results", machines, *tables]) + "\n")


def _table(suite: str, run: Run) -> str:
    head = ["Measure", "kvexport", "Against", "Theirs", "Ratio", "Target", "Verdict"]
    rows = [head, ["---"] * len(head), *(result.cells() for result in run.results)]
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([f"## {suite}", "", f"`python -m benchmarks {suite} {run.options}`", "", *lines])


def _machine() -> str:
    hardware = f"{psutil.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    redis = execute("redis-server", "--version").partition("v=")[2].split()[0]
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return f"{hardware}, {platform.system()}; Python {platform.python_version()}, Redis server {redis}; {packages}."
