"""Prometheus metrics, summed over the workers. Label values come from routes and the store, never from a client."""

import operator
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from kvexport.dtypes import Array
from kvexport.format.catalog import LIVE
from kvexport.names import NUMBER
from kvexport.store import Store
from kvexport.versions.history import ModelInfo

Families = list[Metric]
Gather = Callable[[], Families]

_BY_NUMBER = "(number)"  # All versions that are asked for by number share this, which no label can be.
_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

disable_created_metrics()  # type: ignore[no-untyped-call]
_own = CollectorRegistry()
_requests = Counter("kvexport_requests", "Requests answered.", ["route", "status"], registry=_own)
_latency = Histogram("kvexport_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=_own)
_cache_hits = Counter("kvexport_cache_hits", "Keys answered from the memory tier.", registry=_own)
_cache_misses = Counter("kvexport_cache_misses", "Keys that the memory tier passed to the store.", registry=_own)
_cache_bytes = Gauge("kvexport_cache_bytes", "Size of the memory tier.", registry=_own)
_cache_budget = Gauge("kvexport_cache_budget_bytes", "Its limit.", registry=_own)
_search_bytes = Gauge("kvexport_search_bytes", "Memory that is kept for searches.", registry=_own)
store_errors = Counter("kvexport_store_errors", "Requests and background reads that the store failed.", registry=_own)
shed_requests = Counter("kvexport_shed_requests", "Requests refused for want of capacity.", registry=_own)
shed_connections = Counter("kvexport_shed_connections", "Connections closed to make room for others.", registry=_own)
damaged_reads = Counter("kvexport_damaged_reads", "Requests that met damage.", ["model", "table"], registry=_own)

_served = Gauge("kvexport_served_version", "The version that answers for live.", ["model"], registry=_own)
_awaiting = Gauge("kvexport_awaiting_objects_seconds", "Time that it has stood in.", ["model"], registry=_own)
_catalog_age = Gauge("kvexport_catalog_age_seconds", "Time since its catalog was read.", ["model"], registry=_own)
_shown_models: set[str] = set()

# These are not summed. They show the worker that is furthest behind.
_FURTHEST_BEHIND: dict[str, Callable[[float, float], float]] = {
    "kvexport_served_version": min,
    "kvexport_awaiting_objects_seconds": max,
    "kvexport_catalog_age_seconds": max,
}


class _Keys(Collector):
    """Plain numbers under one lock, since a Counter for each table would be much of the cost of a lookup."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.counts: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))

    def collect(self) -> Iterator[Metric]:
        with self.lock:
            rows = [
                (*key, table, count.copy()) for key, tables in self.counts.items() for table, count in tables.items()
            ]
        for at, (name, meaning) in enumerate([("keys", "Keys looked up"), ("missing_keys", "Keys not found")]):
            by_table = CounterMetricFamily(f"kvexport_{name}", f"{meaning}.", labels=["model", "table"])
            by_label = CounterMetricFamily(
                f"kvexport_label_{name}", f"{meaning}, by label.", labels=["model", "label", "table"]
            )
            for model, label, table, count in rows:
                by_table.add_metric([model, table], count[at])
                by_label.add_metric([model, label, table], count[at])
            yield from summed([[by_table, by_label]])


_keys = _Keys()
_own.register(_keys)


class Lag(NamedTuple):
    served: int
    awaiting_seconds: float
    catalog_age_seconds: float


def show_lags(lags: dict[str, Lag]) -> None:
    gauges = (_served, _awaiting, _catalog_age)
    for model in _shown_models - lags.keys():
        _shown_models.remove(model)
        for gauge in gauges:
            gauge.remove(model)
    for model, lag in lags.items():
        _shown_models.add(model)
        for gauge, value in zip(gauges, lag, strict=True):
            gauge.labels(model).set(value)


def count_request(route: str, status: int, seconds: float) -> None:
    requests, latency = _of_route(route, status)
    requests.inc()
    latency.observe(seconds)


def count_keys(model: str, version: int | str | None, asked: Iterable[tuple[str, Array]]) -> None:
    """`asked` has each entry's table, and which of its keys were found. `version` is what the request named."""
    label = LIVE if version is None else _BY_NUMBER if NUMBER.fullmatch(str(version)) else str(version)
    with _keys.lock:
        counts = _keys.counts[model, label]
        for table, found in asked:
            count = counts[table]
            count[0] += len(found)
            count[1] += found.tobytes().count(0)


class MemoryMeter:
    """It copies the running totals of a store's memory tier and searches into the metrics."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._hits = self._misses = 0

    def read(self) -> None:
        _search_bytes.set(self._store.search_bytes())
        if stats := self._store.cache_stats():
            _cache_hits.inc(stats.hits - self._hits)
            _cache_misses.inc(stats.misses - self._misses)
            self._hits, self._misses = stats.hits, stats.misses
            _cache_bytes.set(stats.nbytes)
            _cache_budget.set(stats.budget)


def report() -> Families:
    """Give this worker's own metrics."""
    return list(_own.collect())


def summed(reports: Iterable[Families]) -> Families:
    families: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in chain.from_iterable(reports):
        families[family.name] = Metric(family.name, family.documentation, family.type)
        combine = _FURTHEST_BEHIND.get(family.name, operator.add)
        for sample in family.samples:
            key = family.name, sample.name, tuple(sample.labels.items())
            totals[key] = combine(totals[key], sample.value) if key in totals else sample.value
    for (family_name, name, labels), total in totals.items():
        families[family_name].add_sample(name, dict(labels), total)
    return list(families.values())


@dataclass
class Page(Collector):
    counted: Families
    models: list[ModelInfo]

    def collect(self) -> Iterator[Metric]:
        numbers = GaugeMetricFamily("kvexport_live_version", "The number of the live version.", labels=["model"])
        ages = GaugeMetricFamily("kvexport_live_version_age_seconds", "Time since it was stored.", labels=["model"])
        steps = GaugeMetricFamily("kvexport_live_step", "Its training step.", labels=["model"])
        held = GaugeMetricFamily("kvexport_model_held", "1 while a newer version is kept back.", labels=["model"])
        for model in self.models:
            held.add_metric([model.name], model.held)
            for version in model.versions:
                if version.version == model.live:
                    numbers.add_metric([model.name], version.version)
                    ages.add_metric([model.name], time.time() - version.created.timestamp())
                    if version.step is not None:
                        steps.add_metric([model.name], version.step)
        yield from (*self.counted, numbers, ages, steps, held)


@cache
def _of_route(route: str, status: int) -> tuple[Counter, Histogram]:
    return _requests.labels(route, status), _latency.labels(route)
