"""What users can tell the server. Each field is a flag of `kvexport serve` and a KVEXPORT_* variable."""

from dataclasses import dataclass, field
from typing import Any

import click

from kvexport.backends.connect import DEFAULT_TIMEOUT

MIB = 1 << 20

_COUNT = click.IntRange(1)
_AMOUNT = click.FloatRange(0, 1e9, min_open=True)
_ANY_AMOUNT = click.FloatRange(0, 1e9)
_FILE = click.Path(exists=True, dir_okay=False)


def _setting(default: Any, help: str, metavar: str | None = None, parse: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar, "type": parse})


@dataclass(frozen=True, eq=False, repr=False)  # It holds secrets.
class Settings:
    store: str | None = None
    host: str = _setting("127.0.0.1", "The address to listen on.", "ADDRESS")
    port: int = _setting(8000, "The port; 0 takes a free one.", "N", click.IntRange(0, 65535))
    grpc_port: int | None = _setting(None, "Also serve gRPC, on this port.", "N", click.IntRange(0, 65535))
    workers: int = _setting(1, "Server processes.", "N", _COUNT)
    cache_mb: float | None = _setting(None, "Keep this much of the rows in each worker's memory.", "N", _ANY_AMOUNT)
    search_mb: float = _setting(4096, "The memory that each worker may keep for searches.", "N", _ANY_AMOUNT)
    warm_up: float = _setting(0, "How long a new live version may wait for its rows to load.", "SECONDS", _ANY_AMOUNT)
    arrival_timeout: float = _setting(
        600, "How long a version may stand in for one whose objects are not all there.", "SECONDS", _ANY_AMOUNT
    )
    serve_stale: float = _setting(
        0, "How long the last known version may answer while the catalog cannot be read.", "SECONDS", _ANY_AMOUNT
    )
    api_keys: str | None = _setting(None, "Require one of these keys. Prefer the variable to the flag.", "KEY,...")
    api_keys_file: str | None = _setting(None, "Require one of the keys in this file, one a line.", "FILE", _FILE)
    no_auth: bool = _setting(False, "Start without API keys, even beyond loopback or with an empty key setting.")
    allowed_hosts: tuple[str, ...] = _setting((), "Other names under which a server without keys answers.", "NAME")
    tls_cert: str | None = _setting(None, "Serve over TLS with this PEM certificate chain.", "FILE", _FILE)
    tls_key: str | None = _setting(None, "Its private key, unless that is in the same file.", "FILE", _FILE)
    max_body_mb: float = _setting(8, "The largest request body, also once decompressed.", "N", _AMOUNT)
    max_depth: int = _setting(8, "How deep a body's lists and maps may nest.", "N", click.IntRange(1, 100))
    max_keys: int = _setting(100_000, "The most keys in a request, over all its tables.", "N", _COUNT)
    max_reply_mb: float = _setting(256, "The largest reply.", "N", _AMOUNT)
    max_top: int = _setting(10_000, "The most keys that a search may ask for.", "N", click.IntRange(1, 10_000))
    max_search_work: float = _setting(
        70_000, "Millions of values that a request's searches may score: rows x width x queries.", "N", _AMOUNT
    )
    max_queue: int = _setting(1024, "Requests that may wait for the store in each worker.", "N", _COUNT)
    queue_timeout: float = _setting(2, "How long a request may wait for its turn.", "SECONDS", _AMOUNT)
    store_timeout: float = _setting(DEFAULT_TIMEOUT, "How long a read from Redis may take.", "SECONDS", _AMOUNT)
    client_timeout: int = _setting(75, "How long a client may take over its headers, or each MiB.", "SECONDS", _COUNT)
    worker_timeout: float = _setting(60, "How long one of several workers may stay unresponsive.", "SECONDS", _AMOUNT)
    drain_timeout: int = _setting(20, "How long requests may take to finish after SIGTERM.", "SECONDS", _COUNT)
    log_format: str = _setting("text", "How to write the log.", None, click.Choice(["text", "json"]))
    access_log: bool = _setting(False, "Log every request.")
