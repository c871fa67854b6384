"""Commands, framed for the wire."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from kvexport.backends.contract import ByteRows, Values
from kvexport.backends.records import as_bytes, rows_within
from kvexport.backends.redis.keys import Key
from kvexport.core.packing import pack_command

Command = tuple[int, bytes]  # A command is its slot and its bytes. It has one reply.

COMMAND_BYTES = 256 << 10  # Redis serves nobody else while it runs a command, and runs one this size within 1 ms.
MAX_ITEMS = 1024  # A command takes this many fields or pairs, since ElastiCache Serverless allows 3,999 arguments.


def pack(*words: bytes | str | int) -> bytes:
    return pack_command(word if isinstance(word, bytes) else str(word).encode() for word in words)


def command(verb: str, key: Key, *arguments: bytes | str | int) -> Command:
    return key.slot, pack(verb, key.name, *arguments)


def commands(verb: str, key: Key, fields: Collection[str]) -> list[Command]:
    """Split the fields over as many commands as they need."""
    listed = list(fields)
    return [command(verb, key, *listed[start : start + MAX_ITEMS]) for start in range(0, len(listed), MAX_ITEMS)]


def script(source: str, key: Key, *arguments: bytes | str | int) -> Command:
    return key.slot, pack("EVAL", source, 1, key.name, *arguments)


def hset_commands(key: Key, fields: ByteRows, values: Values) -> Iterator[Command]:
    step = min(MAX_ITEMS, rows_within(COMMAND_BYTES, values[:MAX_ITEMS]))
    words = [b""] * (2 * len(fields))
    words[::2], words[1::2] = as_bytes(fields), as_bytes(values)
    for start in range(0, len(words), 2 * step):
        yield key.slot, pack_command([b"HSET", key.name, *words[start : start + 2 * step]])
