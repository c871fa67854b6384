"""The record of label moves. It is part of the catalog, so a move and its record are one change."""

from __future__ import annotations

import getpass
import socket
import time
from collections.abc import Mapping
from functools import cache

from kvexport.format.catalog import Catalog, Event

MAX_EVENTS = 50
STREAM = "stream"


def record_moves(catalog: Catalog, before: Mapping[str, int], command: str) -> None:
    """A stream moves `live` every second, so its moves in a row are one event."""
    for label in {**before, **catalog.labels}:
        old, new = before.get(label), catalog.labels.get(label)
        if old != new:
            if command == STREAM and catalog.events and catalog.events[-1].command == STREAM:
                old = catalog.events.pop().old
            catalog.events.append(Event(time.time(), command, _who(), label, old, new))
    del catalog.events[:-MAX_EVENTS]


@cache
def _who() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container may run as a number that has no name.
        return socket.gethostname()
