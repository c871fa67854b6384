"""Request bodies: decompressed and decoded, within limits."""

import zlib
from typing import Any, TypeVar

import msgspec

from kvexport.server.failures import Failure
from kvexport.server.replies import JSON
from kvexport.server.settings import MIB, Settings

Message = TypeVar("Message")

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_CONTAINERS = frozenset((list, dict))


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_mb * MIB:
        limit = f"{settings.max_body_mb:g} MiB (--max-body-mb)"
        raise Failure(413, "body_too_large", f"the body is larger than {limit}; split the request")


def decompress(body: bytes, encoding: str, settings: Settings) -> bytes:
    limit = int(settings.max_body_mb * MIB)
    plain = inflate(body, encoding, limit)
    check_size(limit + 1 if plain is None else len(plain), settings)
    return plain or b""


def inflate(body: bytes, encoding: str, limit: int) -> bytes | None:
    """None if it would be longer than `limit`."""
    encoding = encoding.lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise malformed(f"the Content-Encoding {encoding!r:.40} is not gzip or deflate")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise malformed(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        return None
    if not stream.eof or stream.unused_data:
        raise malformed(f"the body is not one whole {encoding} stream")
    return plain


def decode(body: bytes, media_type: str, kind: type[Message], settings: Settings) -> Message:
    try:
        if media_type == JSON:
            content = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
        else:
            content = msgspec.msgpack.decode(body)
    except RecursionError:
        raise _too_deep(settings) from None
    except msgspec.ValidationError as error:  # Well formed, but with a number that nothing can hold.
        raise ValueError(str(error)) from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise malformed(f"the body is not valid {media_type}: {error}") from None
    if type(content) in _CONTAINERS and _nests_deeper(content, settings.max_depth):
        raise _too_deep(settings)
    return convert(content, kind)


def convert(content: Any, kind: type[Message]) -> Message:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def malformed(why: str) -> Failure:
    return Failure(400, "malformed_body", why)


def _nests_deeper(container: list[Any] | dict[Any, Any], limit: int) -> bool:
    if not limit:
        return True
    items = container.values() if isinstance(container, dict) else container
    if len(items) > 4 and _CONTAINERS.isdisjoint(map(type, items)):  # Keys, without a statement for each.
        return False
    for item in items:  # noqa: SIM110 - a generator would double the time that a small request spends here.
        if type(item) in _CONTAINERS and _nests_deeper(item, limit - 1):
            return True
    return False


def _too_deep(settings: Settings) -> Failure:
    return Failure(422, "too_deep", f"the body nests more than {settings.max_depth} levels deep (--max-depth)")
