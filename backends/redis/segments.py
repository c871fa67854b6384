"""A segment in Redis: a hash for each bucket, sealed by a field that holds its number of records.

Redis evicts, flushes and loses whole keys without a word. The seal goes with the key, so every read asks for it.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

from kvexport.backends.contract import ByteRows, Probe, Values
from kvexport.backends.errors import GoneError
from kvexport.backends.forks import refuse_inherited_writer
from kvexport.backends.records import SCAN_BYTES, rows_within
from kvexport.backends.redis.dispatcher import Replicas
from kvexport.backends.redis.keys import SEAL_FIELD, Key
from kvexport.backends.redis.objects import Objects
from kvexport.backends.redis.resp import COMMAND_BYTES, MAX_ITEMS, Command, command, hset_commands, script
from kvexport.core.packing import pack_command
from kvexport.core.strings import Strings

_BATCH_BYTES = 1 << 20
_BATCHES_IN_FLIGHT = 2  # The server starts on one while the replies to the other come back.

# This must be one step, or the hash could vanish between being counted and being sealed.
_SEAL = """
local found = redis.call('HLEN', KEYS[1]) - redis.call('HEXISTS', KEYS[1], ARGV[1])
if found == tonumber(ARGV[2]) then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
return found
"""


class RedisSegmentWriter:
    def __init__(self, objects: Objects, name: str, buckets: range) -> None:
        self._objects = objects
        self._dispatcher = objects.dispatcher
        self._name = name
        self._buckets = buckets
        self._process = os.getpid()
        self._counts: Counter[int] = Counter()
        self._batch: list[Command] = []
        self._batch_bytes = 0
        self._in_flight: deque[Future[object]] = deque()
        self._senders = ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "kvexport-redis")
        # Every batch repeats this, so that rows stay findable even if a prune or a failover drops the entry.
        self._registration = objects.registration(name, buckets)
        self._dispatcher.run([self._registration])

    def write(self, bucket: int, keys: ByteRows, values: Values) -> None:
        refuse_inherited_writer(self._process)
        if bucket not in self._buckets:
            raise self._dispatcher.target.error(f"segment {self._name} has no bucket {bucket}")
        self._counts[bucket] += len(keys)
        for hset in hset_commands(self._objects.bucket_key(self._name, bucket), keys, values):
            self._batch.append(hset)
            self._batch_bytes += len(hset[1])
            if self._batch_bytes >= _BATCH_BYTES:
                self._send()
        # Saving up a throttled export's rows would send them in bursts, which lookups would queue behind.
        if self._batch and all(sent.done() for sent in self._in_flight):
            self._send()

    def seal(self) -> None:
        refuse_inherited_writer(self._process)
        self._send()
        while self._in_flight:
            self._in_flight.popleft().result()
        seals = [
            script(_SEAL, self._objects.bucket_key(self._name, bucket), SEAL_FIELD, self._counts[bucket])
            for bucket in self._buckets
        ]
        *counts, _ = self._dispatcher.run([*seals, self._registration], Replicas.REQUIRE)
        for bucket, found in zip(self._buckets, counts, strict=True):
            if found != self._counts[bucket]:
                raise _lost(self._objects, self._name, bucket, f"has {found} of its {self._counts[bucket]} records")

    def close(self) -> None:
        self._senders.shutdown(cancel_futures=True)  # It waits, so nothing arrives after a removal.

    def _send(self) -> None:
        if len(self._in_flight) > _BATCHES_IN_FLIGHT:
            self._in_flight.popleft().result()
        self._in_flight.append(self._senders.submit(self._dispatcher.run, [self._registration, *self._batch]))
        self._batch, self._batch_bytes = [], 0


class RedisSegment:
    def __init__(self, objects: Objects, name: str) -> None:
        self.name = name
        self._objects = objects
        self.bucket_key: Callable[[int], Key] = cache(partial(objects.bucket_key, name))

    def scan(self, bucket: int, start: bytes = b"") -> Iterator[tuple[list[bytes], list[bytes]]]:
        records = self._read_bucket(bucket)  # A hash has no order, so all of it is needed before the first batch.
        keys = sorted(records)
        del keys[: bisect_left(keys, start)]
        values = list(map(records.__getitem__, keys))
        step = rows_within(SCAN_BYTES, values)
        for first in range(0, len(keys), step):
            yield keys[first : first + step], values[first : first + step]

    def count(self) -> int:
        (buckets,) = self._objects.buckets([self.name])
        if buckets is None:
            raise self._objects.dispatcher.target.error(f"segment {self.name} is missing: {_CAUSES}")
        keys = [self.bucket_key(bucket) for bucket in buckets]
        replies = self._objects.dispatcher.run(
            [query for key in keys for query in (command("HGET", key, SEAL_FIELD), command("HLEN", key))]
        )
        for bucket, seal, fields in zip(buckets, replies[::2], replies[1::2], strict=True):
            self._check_seal(bucket, seal, fields - 1)
        return sum(map(int, replies[::2]))

    def _read_bucket(self, bucket: int) -> dict[bytes, bytes]:
        key = self.bucket_key(bucket)
        records: dict[bytes, bytes] = {}
        cursor, rows = b"0", 16
        while True:
            ((cursor, items),) = self._objects.dispatcher.read([command("HSCAN", key, cursor, "COUNT", rows)])
            values = items[1::2]
            records.update(zip(items[::2], values, strict=True))
            if cursor == b"0":
                break
            rows = min(4 * rows, MAX_ITEMS, rows_within(COMMAND_BYTES, values))
        seal = records.pop(SEAL_FIELD, None)
        self._check_seal(bucket, seal, len(records))
        return records

    def _check_seal(self, bucket: int, seal: bytes | None, found: int) -> None:
        if seal is None:
            raise _lost(self._objects, self.name, bucket)
        if seal != b"%d" % found:
            raise _lost(self._objects, self.name, bucket, f"has {found} records instead of {seal.decode('latin-1')}")


def fetch(objects: Objects, probes: Sequence[Probe]) -> Strings:
    commands: list[Command] = []
    sources: list[tuple[str, int, int]] = []
    for segment, bucket, keys in probes:
        assert isinstance(segment, RedisSegment)
        name, slot = segment.bucket_key(bucket)
        for start in range(0, len(keys), MAX_ITEMS):
            fields = keys[start : start + MAX_ITEMS]
            commands.append((slot, pack_command((b"HMGET", name, SEAL_FIELD), fields)))
            sources.append((segment.name, bucket, len(fields)))
    values, replies = Strings(), objects.dispatcher.read(commands, as_strings=True)
    for (source, bucket, count), reply in zip(sources, replies, strict=True):
        if type(reply) is not Strings or len(reply) != 1 + count:
            raise objects.dispatcher.target.error("the server did not answer HMGET with a value for each field")
        if reply[0] is None:
            raise _lost(objects, source, bucket)
        values.extend(reply[1:])
    return values


_CAUSES = "it was pruned, or Redis lost it to eviction, a flush, a restart or a failover"


def _lost(objects: Objects, segment: str, bucket: int, evidence: str = "is missing or unfinished") -> GoneError:
    key = objects.bucket_key(segment, bucket).name.decode()
    return GoneError(*objects.dispatcher.target.error(f"{key} {evidence}: {_CAUSES}").args)
