"""Request bodies are decompressed and decoded here, within their limits."""

import json
import zlib
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import msgpack
import msgspec
import numpy as np

from kvexport.errors import RequestError
from kvexport.server.http.encodings import JSON
from kvexport.server.http.failures import Failure
from kvexport.server.service import limits
from kvexport.server.service.service import Service
from kvexport.server.settings import MIB, Settings

Parsed = TypeVar("Parsed")

SMALL_BODY_BYTES = 64 << 10
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_CONTAINERS = frozenset((list, dict))
_MSGPACK_LISTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MSGPACK_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_NOT_JSON_MARKS = bytes(set(range(256)) - set(b'"[{,:'))


class Received(msgspec.Struct):
    headers: dict[bytes, bytes]
    body: bytes


async def parse(received: Received, service: Service, parser: Callable[[bytes], Parsed]) -> Parsed:
    """A body that is large, or that inflates to be, is parsed away from the event loop."""
    body, encoding, settings = received.body, received.headers.get(b"content-encoding", b""), service.settings
    if len(body) <= SMALL_BODY_BYTES and not encoding:
        return parser(body)

    def checked(plain: bytes) -> Parsed:
        check_size(len(plain), settings)
        return parser(plain)

    if len(body) <= SMALL_BODY_BYTES and len(plain := _inflate(body, encoding, SMALL_BODY_BYTES)) <= SMALL_BODY_BYTES:
        return checked(plain)
    return await service.large.run(lambda: checked(_inflate(body, encoding, int(settings.max_body_mb * MIB))))


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_mb * MIB:
        limit = f"{settings.max_body_mb:g} MiB (--max-body-mb)"
        raise Failure(413, "body_too_large", f"the body is larger than {limit}; split the request")


def _inflate(body: bytes, header: bytes, limit: int) -> bytes:
    """Stop as soon as the result is longer than `limit`."""
    encoding = header.decode("latin-1").lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise malformed(f"the Content-Encoding {encoding!r:.40} is not gzip or deflate")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise malformed(f"the body is not valid {encoding}: {error}") from None
    if len(plain) <= limit and (not stream.eof or stream.unused_data):
        raise malformed(f"the body is not one whole {encoding} stream")
    return plain


def decode(kind: type[Parsed], media_type: str, settings: Settings, body: bytes) -> Parsed:
    """A body is parsed once. Only one that is being refused is looked at again, to name the cause."""
    try:
        content = _from_json(body, settings) if media_type == JSON else _from_msgpack(body, settings)
    except RequestError:
        raise
    except (RecursionError, msgpack.StackError):
        why = f"the body nests more than {settings.max_depth} levels deep (--max-depth)"
        raise Failure(422, "too_deep", why) from None
    except msgspec.ValidationError as error:  # The body is well formed, but has a number that nothing can hold.
        raise RequestError(str(error)) from None
    except (msgspec.DecodeError, msgpack.UnpackException, ValueError, TypeError) as error:
        raise malformed(f"the body is not valid {media_type}: {error}") from None
    return convert(content, kind)


def convert(content: Any, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None


def malformed(why: str) -> Failure:
    return Failure(400, "malformed_body", why)


def too_slow(seconds: int) -> Failure:
    return Failure(408, "request_timeout", f"the body, or a MiB of it, took more than {seconds} s (--client-timeout)")


def _from_json(body: bytes, settings: Settings) -> Any:
    body = body.removeprefix(b"\xef\xbb\xbf")
    if len(body) > (most := limits.most_values(settings)) and len(_json_marks(body)) > most:
        msgspec.json.decode(body, type=msgspec.Raw)
        raise limits.too_many_values(settings)
    content = msgspec.json.decode(body)
    fields = _count_fields(content, settings.max_depth)
    if body.count(b":") > fields and _json_marks(body).count(b":") > fields:  # msgspec keeps the last of two fields.
        json.loads(body, object_pairs_hook=_without_repeats)
    return content


def _from_msgpack(body: bytes, settings: Settings) -> Any:
    if len(body) > (most := limits.most_values(settings)) and _msgpack_values(body, most) > most:
        msgspec.msgpack.decode(body, type=msgspec.Raw)
        raise limits.too_many_values(settings)
    content = msgpack.unpackb(body, object_pairs_hook=_without_repeats)
    _count_fields(content, settings.max_depth)
    return content


def _json_marks(body: bytes) -> bytes:
    """Give the brackets, commas and colons that are outside any string. Each value but the first follows one."""
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_JSON_MARKS), np.uint8)
    quotes = marks == ord('"')
    return bytes(marks[~(quotes | np.logical_xor.accumulate(quotes))])


def _msgpack_values(body: bytes, most: int) -> int:
    """Add up the lengths that the lists and maps declare, and stop once they are past `most`."""
    reader, values = msgpack.Unpacker(max_buffer_size=len(body)), 0
    reader.feed(body)
    while values <= most and (at := reader.tell()) < len(body):
        if body[at] in _MSGPACK_LISTS:
            values += reader.read_array_header()
        elif body[at] in _MSGPACK_MAPS:
            values += 2 * reader.read_map_header()
        else:
            reader.skip()
    return values


def _count_fields(content: Any, depth: int) -> int:
    """Count the fields of all maps. Raise RecursionError if anything nests deeper than `depth`."""
    fields, values = 0, [content]
    for _ in range(depth + 1):
        if _CONTAINERS.isdisjoint(map(type, values)):
            return fields
        maps = [value.values() for value in values if type(value) is dict]
        values = list(chain(*maps, *[value for value in values if type(value) is list]))
        fields += sum(map(len, maps))
    raise RecursionError


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise RequestError(f"the body names {name!r:.200} twice in one map; give it once")
    return fields
