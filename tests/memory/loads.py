"""Waiting for the memory tier's loads, and making them wait."""

import threading
from contextlib import contextmanager

from kvexport.memory.held import HeldLayer


def misses_in(store, snapshot, keys, table="t"):
    assert snapshot.preload(wait=60)
    before = store.cache_stats().misses
    snapshot.lookup(table, keys)
    assert store.cache_stats().nbytes <= store.cache_stats().budget
    return store.cache_stats().misses - before


@contextmanager
def held_back(monkeypatch):
    """Loads of large layers stop at their first batch until the block ends. Gives a list of them."""
    loads, go_on, load = [], threading.Event(), HeldLayer.load

    def slow_load(layer, between_batches):
        if layer.size > 1 << 20:
            loads.append(layer.run.layer)
        load(layer, lambda: (layer.size <= 1 << 20 or go_on.wait(60), between_batches()))

    monkeypatch.setattr(HeldLayer, "load", slow_load)
    try:
        yield loads
    finally:
        go_on.set()
