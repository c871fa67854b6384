"""Check the settings, take the port, and run the workers until a signal stops them."""

import asyncio
import logging
import logging.config
import os
import resource
import signal
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import cast

import uvicorn

from kvexport.backends.connect import open_backend
from kvexport.errors import OptionError
from kvexport.server.access import Access
from kvexport.server.http.admission import Admission
from kvexport.server.http.app import create_app
from kvexport.server.http.connection import Connection, drop_closing_connections
from kvexport.server.logs import log_config
from kvexport.server.service import metrics
from kvexport.server.settings import Settings
from kvexport.server.workers import Supervisor

log = logging.getLogger(__name__)


def launch(settings: Settings) -> None:
    host = _resolve(settings.host)
    access = Access(settings, host)
    location = open_backend(settings.store).location  # A bad URL fails here, once, rather than in every worker.
    _check_tls(settings)
    if settings.grpc_port is not None and not find_spec("grpc"):
        raise OptionError("--grpc-port needs grpcio: pip install 'kvexport[grpc]'")
    _allow_many_connections()
    logging.config.dictConfig(log_config(settings.log_format))
    with _listen(host, settings.port) as listener, _reserve(listener, settings.grpc_port) as grpc_address:
        scheme = "https" if settings.tls_cert else "http"
        log.info("Serving %s on %s://%s", location, scheme, _address(listener))
        if grpc_address:
            log.info("Serving gRPC at %s", grpc_address)
        serve = partial(_serve, settings, access, grpc_address)
        if settings.workers == 1:
            serve(listener, metrics.report)
        else:
            Supervisor(serve, listener, settings.worker_timeout).run(settings.workers)


class _Server(uvicorn.Server):
    """gRPC starts first, so that HTTP's probes speak for both. They drain side by side."""

    def __init__(self, config: uvicorn.Config, admission: Admission, grpc_address: str | None) -> None:
        super().__init__(config)
        self._admission, self._grpc_address = admission, grpc_address
        self._stops: list[Callable[[], Awaitable[None]]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc_address:
            from kvexport.server.grpc.listener import Listener

            listener = Listener(self._admission, self._grpc_address)
            await listener.start()
            self._stops.append(listener.stop)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(drop_closing_connections())
        await asyncio.gather(super().shutdown(sockets), *(stop() for stop in self._stops))
        dropping.cancel()


def _serve(
    settings: Settings, access: Access, grpc_address: str | None, listener: socket.socket, all_metrics: metrics.Gather
) -> None:
    gateway = create_app(settings, access, all_metrics)
    config = uvicorn.Config(
        gateway,
        workers=1,
        http=cast(type[asyncio.Protocol], partial(Connection, settings.client_timeout)),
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
    server = _Server(config, gateway.admission, grpc_address)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)  # uvicorn raises the signal again after draining; that is no failure.
    server.run([listener])
    ending = threading.Timer(1, os._exit, [0])  # Python would wait for a thread that hangs in a read.
    ending.daemon = True
    ending.start()


def _resolve(host: str) -> str:
    """The address that is checked is the very one that is bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return str(socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4][0])
    except OSError as error:
        raise OSError(f"cannot listen on {host}: {error.strerror}. Choose another --host") from error


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _reserve(listener: socket.socket, port: int | None) -> Iterator[str | None]:
    """Hold the gRPC port for the workers, which share it. Left to itself, gRPC would share it with a stranger too."""
    if port is None:
        yield None
        return
    host = listener.getsockname()[0]
    with socket.socket(listener.family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise OSError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --grpc-port") from error
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield _address(holder)


def _address(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
