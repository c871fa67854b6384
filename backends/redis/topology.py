"""Which node serves which slot. A single server is a cluster of one node, and Sentinel says which that is.

redis-py's discovery sends COMMAND and SENTINEL MASTERS, which the permissions in the manual do not allow.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any, NamedTuple

import hiredis

from kvexport.backends.redis.keys import SLOTS
from kvexport.backends.redis.node import Node, Refused, Unavailable, describe
from kvexport.backends.redis.resp import pack
from kvexport.backends.redis.sockets import Address
from kvexport.backends.redis.url import Target


class Routes(NamedTuple):
    owners: list[Node | None]  # The index is the slot.
    sole_owner: Node | None  # A cluster has none.


class Topology:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._nodes: dict[Address, Node] = {}
        self._informants = list(target.seeds)  # These are asked for the routes, the most promising first.
        self._routes: Routes | None = None
        self._stale = True
        self._refresh_locks: dict[int, threading.Lock] = {}  # Each process has its own, as a fork may copy one held.

    @property
    def can_fail_over(self) -> bool:
        return self._routes is not None and (self._target.service is not None or self._routes.sole_owner is None)

    def routes(self, deadline: float) -> Routes:
        """While one thread refreshes them, or if nobody answers, the last known routes are used."""
        if self._routes is None:
            self._routes, self._stale = self._discover(deadline), False
        elif self._stale and (lock := self._refresh_locks.setdefault(os.getpid(), threading.Lock())).acquire(False):
            try:
                self._stale = False
                self._routes = self._discover(deadline)
            except Unavailable:
                pass  # If these routes fail too, that marks them stale again.
            finally:
                lock.release()
        return self._routes

    def doubt(self, *, ask_first: Address | None = None, ask_last: Address | None = None) -> None:
        """Have the routes looked up again before their next use."""
        self._rank(ask_first, ask_last)
        self._stale = True

    def node(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes.setdefault(address, Node(address, self._target))
        return self._nodes[address]

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()

    def _rank(self, first: Address | None, last: Address | None) -> None:
        self._informants = sorted(self._informants, key=lambda address: (address == last) - (address == first))

    def _discover(self, deadline: float) -> Routes:
        informants = self._informants
        ask = self._ask_sentinel if self._target.service else self._ask_node
        for position, address in enumerate(informants):
            # One that is frozen must leave time for the others, and for the command that is waiting.
            now = time.monotonic()
            share = min(deadline - now, self._target.timeout) / (3 if self._routes or len(informants) > 1 else 1)
            try:
                return ask(self.node(address), now + share)
            except Unavailable:
                self._rank(None, address)
                if position == len(informants) - 1 or time.monotonic() > deadline:
                    raise
        raise AssertionError("A URL has at least one seed")

    def _ask_sentinel(self, sentinel: Node, deadline: float) -> Routes:
        service = str(self._target.service)
        reply = sentinel.ask(pack("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service), deadline)
        if isinstance(reply, hiredis.ReplyError):
            raise Refused(
                f"{describe(sentinel.address)} is not a Sentinel, or needs ?sentinel_password= in the URL ({reply})"
            )
        if reply is None:
            raise Unavailable(f"it knows no service named {service!r}", sentinel.address)
        return _all_to(self.node((reply[0].decode(), int(reply[1]))))

    def _ask_node(self, node: Node, deadline: float) -> Routes:
        reply = node.ask(pack("CLUSTER", "SLOTS"), deadline)
        if isinstance(reply, hiredis.ReplyError):  # Cluster mode is off, or the command is.
            if self.can_fail_over:
                raise Unavailable(str(reply), node.address)
            return _all_to(node)
        if not reply:
            raise Unavailable("its cluster has no slots assigned", node.address)
        owners: list[Node | None] = [None] * SLOTS
        members = []
        for first, last, *servers in reply:
            nodes = [self._member(server, node.address) for server in servers]
            owners[first : last + 1] = [nodes[0]] * (last + 1 - first)
            members += [member.address for member in nodes]
        # The seeds stay: their names may lead to a cluster whose every address has changed.
        self._informants = list(dict.fromkeys([node.address, *members, *self._target.seeds]))
        return Routes(owners, None)

    def _member(self, server: list[Any], informant: Address) -> Node:
        """A server of CLUSTER SLOTS is its endpoint, port and id and, since Redis 7, its other names in pairs."""
        endpoint, port = server[:2]
        pairs = server[3] if len(server) > 3 else []
        names = dict(zip(pairs[::2], pairs[1::2], strict=True))
        if endpoint == b"?":  # The cluster prefers hostnames, and this node has none.
            endpoint = names.get(b"ip")
        node = self.node((endpoint.decode() if endpoint else informant[0], port))  # A node may not know its own host.
        node.hostname = names.get(b"hostname", b"").decode() or None
        return node


def _all_to(node: Node) -> Routes:
    return Routes([node] * SLOTS, node)
