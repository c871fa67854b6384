"""The Redis backend, and its catalogs."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from weakref import WeakValueDictionary

from kvexport.backends.contract import Load, Probe, Segment, SegmentWriter, Shelf
from kvexport.backends.redis import capacity, segments
from kvexport.backends.redis.dispatcher import Dispatcher, Replicas
from kvexport.backends.redis.keys import KeyNames
from kvexport.backends.redis.objects import Objects
from kvexport.backends.redis.resp import command, script
from kvexport.backends.redis.url import Target

# A swap whose reply was lost is sent again, and knows itself by its token among those of the last 64.
# The HDEL removes nothing. Redis lets a script that has begun to write go on even at maxmemory.
_SWAP = """
local model, token, new, expected = ARGV[1], ARGV[2], ARGV[3], ARGV[4] or false
local catalog, tokens = unpack(redis.call('HMGET', KEYS[1], model, model .. ':swaps'))
tokens = tokens or ''
if not string.find(tokens, token, 1, true) then
  if catalog ~= expected then return 0 end
  catalog, tokens = new, string.sub(token .. tokens, 1, 64 * #token)
end
redis.call('HDEL', KEYS[1], '')
redis.call('HSET', KEYS[1], model, catalog, model .. ':swaps', tokens)
return 1
"""


class RedisBackend:
    remote = True
    in_place = False
    page_bytes = 560

    def __init__(self, target: Target) -> None:
        self.location = target.location
        self._dispatcher = Dispatcher(target)
        self._keys = KeyNames(target.prefix)

    def models(self) -> list[str]:
        (fields,) = self._dispatcher.read([command("HKEYS", self._keys.catalogs)])
        return sorted(field.decode() for field in fields if b":" not in field)

    def shelf(self, model: str) -> Shelf:
        return RedisShelf(self._dispatcher, self._keys, model)

    def bucket_count(self, load: Load) -> int:
        return capacity.bucket_count(load, len(self._dispatcher.primaries()))

    def check_room(self, loads: Sequence[Load]) -> tuple[int, list[str]]:
        return capacity.check_room(self._dispatcher, loads)

    def close(self) -> None:
        self._dispatcher.close()


class RedisShelf(Objects):
    def __init__(self, dispatcher: Dispatcher, keys: KeyNames, model: str) -> None:
        super().__init__(dispatcher, keys, model)
        self._open_segments: WeakValueDictionary[str, segments.RedisSegment] = WeakValueDictionary()

    def catalog(self) -> bytes | None:
        catalog: bytes | None = self.dispatcher.read([command("HGET", self._keys.catalogs, self._model)])[0]
        return catalog

    def swap_catalog(self, expected: bytes | None, new: bytes) -> bool:
        condition = () if expected is None else (expected,)
        swap = script(_SWAP, self._keys.catalogs, self._model, os.urandom(8).hex(), new, *condition)
        return bool(self.dispatcher.run([swap], Replicas.AWAIT)[0])

    def create_segment(self, name: str, buckets: range) -> SegmentWriter:
        return segments.RedisSegmentWriter(self, name, buckets)

    def open_segment(self, name: str) -> Segment:
        return self._open_segments.setdefault(name, segments.RedisSegment(self, name))

    def prefetch(self, segments: Collection[str]) -> None:
        """The server decides what it keeps in memory."""

    def fetch(self, probes: Sequence[Probe]) -> Iterable[bytes | None]:
        return segments.fetch(self, probes)
