"""Run batches of commands: one round trip to each node, repeated where a node is away or a slot has moved.

Any command may be run twice, and those of one batch in any order.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeVar

import hiredis

from kvexport.backends.redis.node import Link, Node, Refused, Unavailable, describe, is_transient
from kvexport.backends.redis.resp import Command, pack
from kvexport.backends.redis.topology import Topology
from kvexport.backends.redis.url import Target

T = TypeVar("T")

_PATIENCE = 10  # A write waits this many timeouts, which is long enough for a failover.
_ASKING = pack("ASKING")
_ADVICE = {
    "OOM": "Redis is out of memory. Raise maxmemory, or free some with `kvexport prune`",
    "NOAUTH": "authentication is required. Put the password in the URL",
    "NOREPLICAS": "Redis has fewer working replicas than its min-replicas-to-write",
    "NOPERM": "the Redis user lacks a permission that kvexport needs",
    "MOVED": "the cluster's slots could not be followed. Check that the user may run CLUSTER SLOTS",
}


class Replicas(Enum):
    IGNORE = auto()
    AWAIT = auto()  # This waits half the timeout at most, since the write has happened either way.
    REQUIRE = auto()


class Dispatcher:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._topology = Topology(target)

    def read(self, commands: Sequence[Command], *, as_strings: bool = False) -> list[Any]:
        """A read fails within the timeout. `as_strings` is as in `Link.receive`."""
        batch = _Batch(self.target, self._topology, commands, as_strings=as_strings)
        return self._persist(batch.attempt, self.target.timeout)

    def run(self, commands: Sequence[Command], replicas: Replicas = Replicas.IGNORE) -> list[Any]:
        """This waits out a stall or a failover."""
        if replicas is not Replicas.IGNORE:
            self._topology.doubt()  # A primary that Sentinel has just replaced still accepts writes, and loses them.
        batch = _Batch(self.target, self._topology, commands, replicas)
        return self._persist(batch.attempt, _PATIENCE * self.target.timeout)

    def primaries(self) -> dict[Node, int]:
        """Return each primary with the number of its slots."""
        owners = self._persist(self._topology.routes, self.target.timeout).owners
        return Counter(filter(None, owners))

    def ask(self, node: Node, *words: str) -> Any:
        """Return None if the command is disabled or forbidden."""
        reply = self._persist(lambda deadline: node.ask(pack(*words), deadline), self.target.timeout)
        return None if isinstance(reply, hiredis.ReplyError) else reply

    def check_replicas(self, node: Node) -> list[str]:
        """Return a warning if writes to this node cannot wait for its replicas. Those writes will not log it again."""
        role = self.ask(node, "ROLE")
        refused = role is None or (_replica_count(role) and self.ask(node, "WAIT", "1", "1") is None)
        warnings = [_refusal(node, "WAIT" if role else "ROLE")] if refused else []
        self.target.warned.update(warnings)
        return warnings

    def close(self) -> None:
        self._topology.close()

    def _persist(self, attempt: Callable[[float], T], seconds: float) -> T:
        started = time.monotonic()
        deadline, pause, failures, problem = started + seconds, 0.0, 0, ""
        while True:
            try:
                return attempt(deadline)
            except Refused as error:
                problem = str(error)
                break
            except Unavailable as error:
                # A retry that runs out of time must not hide why it was needed.
                problem = f"{problem}; then {error}" if failures and time.monotonic() >= deadline else str(error)
                self._topology.doubt(ask_last=error.address)
                # Where no other node can take over, a server that is plainly down is not waited for as long.
                hopeless = error.down and not self._topology.can_fail_over
            failures += 1
            limit = started + seconds / _PATIENCE if hopeless and failures > 1 else deadline
            if time.monotonic() + pause >= limit:
                break
            time.sleep(pause)
            pause = min(2 * pause + 0.005, 0.25)
        raise self.target.error(problem)  # Out here, no error that may quote a password is chained to it.


class _Batch:
    """Commands on their way. Each attempt sends those that have no answer yet."""

    def __init__(
        self,
        target: Target,
        topology: Topology,
        commands: Sequence[Command],
        replicas: Replicas = Replicas.IGNORE,
        *,
        as_strings: bool = False,
    ) -> None:
        self._target = target
        self._topology = topology
        self._commands = commands
        self._replicas = replicas
        self._as_strings = as_strings
        self._replies: list[Any] = [None] * len(commands)
        self._pending: Sequence[int] = range(len(commands))
        self._detours: dict[int, Node] = {}  # These commands' keys have moved ahead of their slots.

    def attempt(self, deadline: float) -> list[Any]:
        if not self._pending:
            return self._replies
        owners, sole_owner = self._topology.routes(deadline)
        shares = [(sole_owner, self._pending)] if sole_owner else self._share_out(owners)
        detours, self._detours = self._detours, {}
        links: list[Link] = []
        errors: list[tuple[int, Node]] = []
        try:
            for node, positions in shares:
                links.append(link := node.acquire(deadline))
                link.send(self._wire(positions, detours), deadline)
            for link, (node, positions) in zip(links, shares, strict=True):
                replies = link.receive(deadline, as_strings=self._as_strings)
                for position, reply in zip(positions, replies[1::2] if detours else replies, strict=True):
                    self._replies[position] = reply
                    if type(reply) is hiredis.ReplyError:
                        errors.append((position, node))
            if self._replicas is not Replicas.IGNORE:
                for link in links:
                    self._wait_for_replicas(link, deadline)
        finally:
            for link in links:
                link.node.release(link)
        if errors:
            raise self._plan_retry(errors)
        return self._replies

    def _share_out(self, owners: list[Node | None]) -> list[tuple[Node, Sequence[int]]]:
        shares: dict[Node, list[int]] = defaultdict(list)
        for position in self._pending:
            slot = self._commands[position][0]
            node = self._detours.get(position) or owners[slot]
            if node is None:
                raise Unavailable(f"no node of the cluster serves slot {slot}")
            shares[node].append(position)
        # Everyone takes connections in the same order, so full pools cannot deadlock.
        return sorted(shares.items(), key=lambda share: share[0].address)

    def _wire(self, positions: Sequence[int], detours: dict[int, Node]) -> list[bytes]:
        if not detours:
            return [self._commands[position][1] for position in positions]
        # Every command gets a word before it, so that every second reply is a real one.
        preface = {True: _ASKING, False: pack("PING")}
        return [part for position in positions for part in (preface[position in detours], self._commands[position][1])]

    def _plan_retry(self, errors: list[tuple[int, Node]]) -> Exception:
        self._pending = [position for position, _ in errors]
        for position, node in errors:
            reply = self._replies[position]
            code, _, details = str(reply).partition(" ")
            problem = f"{_ADVICE[code]} ({reply})" if code in _ADVICE else f"{describe(node.address)} replied: {reply}"
            if code == "ASK":
                host, _, port = details.partition(" ")[2].rpartition(":")
                detour = self._detours[position] = self._topology.node((host or node.address[0], int(port)))
                # CLUSTER SLOTS omits a node that has no slot yet, and the nodes often share one certificate.
                detour.hostname = detour.hostname or node.hostname
            elif code == "MOVED":
                self._topology.doubt(ask_first=node.address)
            elif not is_transient(reply):
                return Refused(problem)
        return Unavailable(problem, down=code in ("MOVED", "READONLY"))

    def _wait_for_replicas(self, link: Link, deadline: float) -> None:
        """WAIT covers this connection's last write, and with it all that the node took before."""
        role = link.ask(pack("ROLE"), deadline)
        if isinstance(role, hiredis.ReplyError):
            self._target.warn_once(_refusal(link.node, "ROLE"))
        elif wanted := _replica_count(role):
            confirmed = link.ask(pack("WAIT", wanted, max(1, int(500 * link.node.time_left(deadline)))), deadline)
            if isinstance(confirmed, hiredis.ReplyError):
                self._target.warn_once(_refusal(link.node, "WAIT"))
            elif confirmed < wanted and self._replicas is Replicas.REQUIRE:
                raise Unavailable(f"only {confirmed} of its {wanted} replicas confirmed the write", link.node.address)


def _replica_count(role: list[Any]) -> int:
    """The replicas come last. Redis puts an offset before them, and Dragonfly does not."""
    return len(role[-1]) if role[0] == b"master" and isinstance(role[-1], list) else 0


def _refusal(node: Node, verb: str) -> str:
    return (
        f"Redis at {describe(node.address)} refuses {verb}, so writes do not wait for replicas, and a failover may "
        f"lose the newest version. Allow {verb} if you can"
    )
