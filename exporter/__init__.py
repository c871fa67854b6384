"""Export checkpoints to LMDB, RocksDB or Redis, and look their embeddings up."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvexport.errors import CheckpointError, ConflictError, DamageError, NotFoundError, StoreError

if TYPE_CHECKING:
    from kvexport.search.ranking import Best
    from kvexport.server.client import AsyncClient, Client
    from kvexport.snapshots.queries import Rows
    from kvexport.snapshots.snapshot import Snapshot
    from kvexport.store import Store, export, open_store
    from kvexport.streams.stream import Stream
    from kvexport.writer.dbwriter import DBWriter
    from kvexport.writer.report import Report

__version__ = "0.3.0"
__all__ = [
    "AsyncClient",
    "Best",
    "CheckpointError",
    "Client",
    "ConflictError",
    "DBWriter",
    "DamageError",
    "NotFoundError",
    "Report",
    "Rows",
    "Snapshot",
    "Store",
    "StoreError",
    "Stream",
    "export",
    "open_store",
]

# Imported on first use, so that `kvexport --help` starts at once and training code loads no HTTP library.
_MODULES = {
    "AsyncClient": "server.client",
    "Best": "search.ranking",
    "Client": "server.client",
    "DBWriter": "writer.dbwriter",
    "Report": "writer.report",
    "Rows": "snapshots.queries",
    "Snapshot": "snapshots.snapshot",
    "Store": "store",
    "Stream": "streams.stream",
    "export": "store",
    "open_store": "store",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvexport' has no attribute {name!r}")
    return getattr(import_module(f"kvexport.{_MODULES[name]}"), name)
