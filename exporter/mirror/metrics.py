"""A mirror's lag, for Prometheus. It is worked out at each scrape, so it also grows while a pass hangs."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvexport.mirror.store import Mirror


class _Lags(Collector):
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def collect(self) -> Iterator[GaugeMetricFamily]:
        meaning = "Seconds since the target was last known to have all that the source had."
        gauge = GaugeMetricFamily("kvexport_mirror_lag_seconds", meaning, labels=["model"])
        for model, seconds in self._mirror.lags().items():
            gauge.add_metric([model], seconds)
        yield gauge


def serve_metrics(mirror: Mirror, host: str, port: int) -> None:
    registry = CollectorRegistry()
    registry.register(_Lags(mirror))
    start_http_server(port, host, registry)
