"""How many buckets records need, how much memory they will take, and whether Redis has it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kvexport.backends.contract import MAX_BUCKETS, Load
from kvexport.backends.redis.dispatcher import Dispatcher
from kvexport.backends.redis.keys import SLOTS
from kvexport.backends.redis.node import Node, describe

_BUCKET_BYTES = 32 << 20  # A bucket is sorted in memory when it is scanned, and migrates in one piece.
_BUCKETS_PER_PRIMARY = 16
_TOO_FEW_TO_SPREAD = 256
_HASH_BYTES = 250  # This covers a key's name, its entry in the keyspace and its hash's header.
_COMPACT_ENTRIES_SINCE = {"redis": (8, 6), "valkey": (8, 1)}


def bucket_count(load: Load, primaries: int) -> int:
    """Use as few as will do, since a lookup costs a command for each bucket that it touches."""
    size = load.records * (load.key_bytes + load.value_bytes)
    wanted = -(-size // _BUCKET_BYTES)
    if primaries > 1 and (load.records > _TOO_FEW_TO_SPREAD or size > 1 << 20):
        wanted = max(wanted, _BUCKETS_PER_PRIMARY * primaries)
    return min(_power_of_two(wanted), MAX_BUCKETS)


def check_room(dispatcher: Dispatcher, loads: Sequence[Load]) -> tuple[int, list[str]]:
    """Its warnings are of ways to lose rows. A lookup of lost rows fails, so none can make an answer wrong."""
    primaries = dispatcher.primaries()
    total, warnings = 0, []
    for node, slots in primaries.items():
        name = f"Redis at {describe(node.address)}"
        facts = _facts(dispatcher, node)
        needed = sum(_memory(load, bucket_count(load, len(primaries)), facts) for load in loads) * slots // SLOTS
        total += needed
        if "kvrocks_version" in facts:
            _check_disk(dispatcher, node, needed, facts)
            # Two stores that differ only in that number would serve each other's models.
            if dispatcher.target.options["db"] and not int(facts.get("redis_databases", 0)):
                raise dispatcher.target.error(
                    f"{name} is Kvrocks, which ignores the database number. Keep stores apart with ?prefix= instead"
                )
        elif "maxmemory" in facts:
            _check_memory(dispatcher, node, needed, facts)
        else:
            warnings.append(f"{name} does not tell its maxmemory, so its memory and eviction policy went unchecked")
        # The volatile policies spare our keys, none of which expires.
        if not (policy := facts.get("maxmemory_policy", "noeviction")).startswith(("noeviction", "volatile")):
            warnings.append(f"{name} may evict rows, since its maxmemory-policy is {policy}. Set it to noeviction")
        warnings += dispatcher.check_replicas(node)
    return total, warnings


def _check_memory(dispatcher: Dispatcher, node: Node, needed: int, facts: dict[str, str]) -> None:
    limit = int(facts["maxmemory"])
    free = max(0, limit - int(facts.get("used_memory", 0)) + int(facts.get("mem_not_counted_for_evict", 0)))
    if limit and needed > free:
        raise dispatcher.target.error(
            f"not enough memory: the export needs about {needed / 1e6:,.1f} MB on {describe(node.address)}, "
            f"which has {free / 1e6:,.1f} MB free under its maxmemory of {limit / 1e6:,.1f} MB. "
            "Raise maxmemory, free some with `kvexport prune`, or store smaller rows with --dtype"
        )


def _check_disk(dispatcher: Dispatcher, node: Node, needed: int, facts: dict[str, str]) -> None:
    """Kvrocks keeps its data on a disk, of which max-db-size may allow it only a part."""
    for limit, used in (("disk_capacity", "used_disk_size"), ("max_db_size", "used_db_size")):
        if int(facts.get(limit, 0)) and needed > (free := max(0, int(facts[limit]) - int(facts[used]))):
            raise dispatcher.target.error(
                f"not enough space: the export needs about {needed / 1e6:,.1f} MB on {describe(node.address)}, which "
                f"has {free / 1e6:,.1f} MB free of its {limit}. Raise that, or free some with `kvexport prune`"
            )


def _facts(dispatcher: Dispatcher, node: Node) -> dict[str, str]:
    """What CONFIG and INFO say, under INFO's spelling. Hosted services often disable one of them."""
    facts: dict[str, str] = {}
    for pattern in ("maxmemory*", "redis-databases"):
        words = [word.decode() for word in dispatcher.ask(node, "CONFIG", "GET", pattern) or ()]
        facts.update(zip(words[::2], words[1::2], strict=True))
    for line in (dispatcher.ask(node, "INFO") or b"").decode(errors="replace").splitlines():
        name, _, value = line.partition(":")
        facts[name] = value
    return {name.replace("-", "_"): value for name, value in facts.items()}


def _memory(load: Load, buckets: int, facts: dict[str, str]) -> int:
    """The constants are fitted to real servers, on which the result is within a fifth."""
    records = -(-load.records // buckets)
    product = "valkey" if "valkey_version" in facts else "redis"
    version = tuple(map(int, re.findall(r"\d+", facts.get(f"{product}_version", ""))))
    links = 3 if version >= _COMPACT_ENTRIES_SINCE[product] else 26
    entry = links + _allocation(load.key_bytes) + _allocation(load.value_bytes)
    return buckets * (_HASH_BYTES + records * entry + 8 * _power_of_two(records))


def _allocation(size: int) -> int:
    """Redis adds a short header, and jemalloc rounds up to one of four sizes in each doubling."""
    step = max(8, _power_of_two(size + 4) // 8)
    return -(-(size + 4) // step) * step


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
