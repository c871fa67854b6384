"""Check the settings, take the port, and run the workers until a signal stops them."""

import inspect
import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from kvexport.backends.connect import open_backend
from kvexport.errors import OptionError
from kvexport.server.logs import log_config
from kvexport.server.protocol import JoiningProtocol
from kvexport.server.settings import Settings

_SHARED_MEMORY = "/dev/shm"

log = logging.getLogger(__name__)


def launch(settings: Settings) -> None:
    keys = settings.read_api_keys()
    location = open_backend(settings.store).location  # A bad URL fails here, once, rather than in every worker.
    _check_tls(settings)
    _allow_many_connections()
    config = uvicorn.Config(
        partial(_worker_app, settings, keys),
        factory=True,
        workers=settings.workers,
        http=JoiningProtocol,
        lifespan="on",
        ws="none",
        log_config=log_config(settings.log_format),
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.client_timeout,
        timeout_graceful_shutdown=settings.drain_timeout,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    with _listen(settings.host, settings.port) as listener, _shared_metrics(settings.workers):
        host, port = listener.getsockname()[:2]
        warn_if_exposed(host, keys)
        scheme = "https" if settings.tls_cert else "http"
        log.info("Serving %s on %s://%s:%d", location, scheme, f"[{host}]" if ":" in host else host, port)
        _run(config, listener)


def warn_if_exposed(address: str, api_keys: list[str]) -> None:
    if not api_keys and not ipaddress.ip_address(address).is_loopback:
        log.warning("Anyone who can reach %s can read every model: set KVEXPORT_API_KEYS to require a key", address)


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        for listener in self.sockets:
            listener.close()  # Or new connections would queue, never to be answered, while the workers drain.
        super().terminate_all()


def _worker_app(settings: Settings, keys: list[str]) -> Any:
    from kvexport.server.app import create_app  # Only now: prometheus_client reads its variable when it is imported.

    return create_app(settings, keys)


def _run(config: uvicorn.Config, listener: socket.socket) -> None:
    server = uvicorn.Server(config)
    if config.workers > 1:
        # Only older releases of uvicorn must be told what a worker runs.
        target: dict[str, Any] = (
            {"target": server.run} if "target" in inspect.signature(Multiprocess).parameters else {}
        )
        _Supervisor(config, sockets=[listener], **target).run()
        return
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)  # uvicorn raises the signal again after draining; that is no failure.
    server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except ssl.SSLError as error:
            files = " and ".join(filter(None, [settings.tls_cert, settings.tls_key]))
            raise OptionError(f"{files} must hold a PEM certificate and its unencrypted key: {error}") from error
    elif settings.tls_key:
        raise OptionError("--tls-key needs --tls-cert")


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def _shared_metrics(workers: int) -> Iterator[None]:
    """Several workers count in files that all of them read. One worker needs nothing writable."""
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    if workers == 1:
        yield
        return
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="kvexport-metrics-", dir=parent) as directory:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
        yield
