"""Pooled connections to one server.

redis-py is not used. Its public calls take no deadline, make a round trip half as long again, and check a certificate
only against the name that was dialled. hiredis, its parser, reads the replies, apart from those with a lookup's
values.
"""

from __future__ import annotations

import os
import queue
import socket
import ssl
import time
from contextlib import suppress
from typing import Any

import hiredis

from kvexport.backends.redis import sockets
from kvexport.backends.redis.resp import pack
from kvexport.backends.redis.sockets import Address
from kvexport.backends.redis.url import Target
from kvexport.core.replies import ProtocolError, read_arrays

_TRANSIENT_REPLIES = (
    *("LOADING", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "BUSY", "UNBLOCKED", "MOVED", "NOREPLICAS"),
    "ERR max number of clients",
)


class Refused(Exception):
    """The server said no, and would say so again."""


class Unavailable(Exception):
    """There is no answer now, but there may be one later, or from another node."""

    def __init__(self, problem: str, address: Address | None = None, *, down: bool = False) -> None:
        super().__init__(problem if address is None else f"{describe(address)} is unavailable: {problem}")
        self.address = address
        self.down = down  # A server that is only slow or busy is not down.


def describe(address: Address) -> str:
    host, port = address
    return f"{host}:{port}" if port else host


def is_transient(reply: hiredis.ReplyError) -> bool:
    return str(reply).startswith(_TRANSIENT_REPLIES)


class Link:
    """One connection, held by one thread at a time."""

    def __init__(self, node: Node, connection: socket.socket) -> None:
        self.node = node
        self.unread = 0
        self._socket = connection
        self._parser = hiredis.Reader()
        self._buffer = bytearray(64 << 10)

    def send(self, commands: list[bytes], deadline: float) -> None:
        self.unread += len(commands)
        try:
            self._wait_until(deadline)
            self._socket.sendall(b"".join(commands))
        except OSError as error:
            raise self.node.failed(error) from None

    def receive(self, deadline: float, *, as_strings: bool = False) -> list[Any]:
        """Every reply that is due, errors included. A long one may pass the deadline as long as it keeps arriving.

        With `as_strings`, the commands ask for arrays of values, and each comes as `Strings`.
        """
        try:
            self._wait_until(deadline)
            replies = self._arrays() if as_strings else [self._reply() for _ in range(self.unread)]
        except OSError as error:
            raise self.node.failed(error) from None
        except (hiredis.ProtocolError, ProtocolError):
            raise Refused(f"{describe(self.node.address)} does not speak the Redis protocol") from None
        self.unread = 0
        return replies

    def ask(self, command: bytes, deadline: float) -> Any:
        """The reply to one command. An error that will not pass is returned, not raised."""
        self.send([command], deadline)
        (reply,) = self.receive(deadline)
        if isinstance(reply, hiredis.ReplyError) and is_transient(reply):
            raise Unavailable(str(reply), self.node.address)
        return reply

    def close(self) -> None:
        self._socket.close()

    def _reply(self) -> Any:
        while (reply := self._parser.gets()) is False:
            self._parser.feed(self._buffer, 0, self._read_into(self._buffer))  # type: ignore[arg-type]
        return reply

    def _arrays(self) -> list[Any]:
        return [
            hiredis.ReplyError(reply[1:].decode(errors="replace"))
            if type(reply) is bytes and reply.startswith(b"-")
            else reply
            for reply in read_arrays(self.unread, self._read_into)
        ]

    def _read_into(self, buffer: bytearray | memoryview) -> int:
        if not (size := self._socket.recv_into(buffer)):
            raise ConnectionResetError("it closed the connection")
        return size

    def _wait_until(self, deadline: float) -> None:
        """Setting it takes a system call, and from one lookup to the next it hardly differs."""
        if abs(deadline - time.monotonic() - (self._socket.gettimeout() or 0)) > 0.005:
            self._socket.settimeout(self.node.time_left(deadline))


class Node:
    def __init__(self, address: Address, target: Target) -> None:
        self.address = address
        self.hostname: str | None = None  # A cluster may announce one beside the address.
        self._target = target
        self._tls: ssl.SSLContext | None = None
        self._timeout = target.timeout
        self._max_connections = target.max_connections
        self._start_pool()

    def acquire(self, deadline: float) -> Link:
        if self._process != os.getpid():
            self._start_pool()  # Sharing the parent's sockets would hand one process the other's rows.
        try:
            self._permits.get(timeout=self.time_left(deadline))
        except queue.Empty:
            raise Unavailable(f"all {self._max_connections} connections to it are waiting", self.address) from None
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            if time.monotonic() > deadline:
                raise self.failed(TimeoutError())
            return self._open_link(deadline)
        except BaseException:
            self._permits.put(None)
            raise

    def release(self, link: Link) -> None:
        if link.unread:
            link.close()  # Its next user would take these replies for their own.
        else:
            self._idle.append(link)
        self._permits.put(None)

    def ask(self, command: bytes, deadline: float) -> Any:
        link = self.acquire(deadline)
        try:
            return link.ask(command, deadline)
        finally:
            self.release(link)

    def time_left(self, deadline: float) -> float:
        """No wait exceeds the timeout, so a patient caller notices a frozen node and looks for its successor."""
        return min(max(deadline - time.monotonic(), 0.05), self._timeout)

    def failed(self, error: OSError) -> Unavailable:
        self.close()  # After a restart, the idle connections are dead too.
        if isinstance(error, TimeoutError):
            return Unavailable(f"timed out (the timeout is {self._timeout:g} s)", self.address)
        return Unavailable(str(error), self.address, down=True)

    def close(self) -> None:
        self._tls = None  # Its files may have been renewed by the next time.
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _start_pool(self) -> None:
        self._idle: list[Link] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # This is a cheaper semaphore.
        for _ in range(self._max_connections):
            self._permits.put(None)
        self._process = os.getpid()

    def _open_link(self, deadline: float) -> Link:
        # A certificate may carry the announced hostname or the address.
        link = Link(self, self._connect([*dict.fromkeys(filter(None, (self.hostname, self.address[0])))], deadline))
        try:
            self._log_in(link, deadline)
        except BaseException:
            link.close()
            raise
        return link

    def _connect(self, names: list[str], deadline: float) -> socket.socket:
        options = self._target.options
        try:
            tls = self._tls = (self._tls or sockets.tls_context(options)) if self._target.tls else None
        except OSError as error:
            raise Refused(f"the URL's ssl_ options cannot be used: {error}") from None
        try:
            connection = sockets.dial(self.address, options, self.time_left(deadline))
            return tls.wrap_socket(connection, server_hostname=names[0]) if tls else connection
        except ssl.SSLCertVerificationError as error:
            if names[1:] and sockets.is_wrong_name(error):
                return self._connect(names[1:], deadline)
            self.close()
            announced = f" (announced as {self.hostname})" if self.hostname else ""
            raise Refused(
                f"the certificate of {describe(self.address)}{announced} was not accepted: "
                f"{error.verify_message.rstrip('.')}. {sockets.advice(error)}"
            ) from None
        except OSError as error:
            raise self.failed(error) from None
        except ValueError as error:  # The host is not a name at all.
            raise Refused(f"could not connect to {describe(self.address)}: {error}") from None

    def _log_in(self, link: Link, deadline: float) -> None:
        def refusal(*words: str | int) -> hiredis.ReplyError | None:
            reply = link.ask(pack(*words), deadline)
            return reply if isinstance(reply, hiredis.ReplyError) else None

        options, is_sentinel = self._target.options, self._target.service and self.address in self._target.seeds
        user, password = (
            options.get(f"sentinel_{name}" if is_sentinel else name, "") for name in ("username", "password")
        )
        if (user or password) and (error := refusal("AUTH", *filter(None, [user]), password)):
            raise Refused(f"authentication failed; check the user and password in the URL ({error})")
        if options["db"] and not is_sentinel and (error := refusal("SELECT", options["db"])):
            raise Refused(f"could not use database {options['db']} of {describe(self.address)}: {error}")
        if "client_name" in options and (error := refusal("CLIENT", "SETNAME", options["client_name"])):
            self._target.warn_once(f"Redis at {describe(self.address)} refused the client_name: {error}")
