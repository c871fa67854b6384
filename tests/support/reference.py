"""A second reader of the stored format, written from docs/internals/format.md. It shares no code with the first."""

import io
import struct
from functools import lru_cache

import google_crc32c
import msgpack
import numpy as np
import xxhash

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def mix(word):
    word = (word + 0x9E3779B97F4A7C15) & MASK
    word = ((word ^ word >> 30) * 0xBF58476D1CE4E5B9) & MASK
    word = ((word ^ word >> 27) * 0x94D049BB133111EB) & MASK
    return word ^ word >> 31


def word_sum(data, first):
    words = struct.unpack(f"<{len(data) // 4}I", data)
    return sum(word * (mix(number + 1) | 1) for number, word in enumerate(words, first)) & MASK


def record_hash(code, value):
    return mix(word_sum(code.ljust(16, b"\0") + value + bytes(-len(value) % 4), 0))


def opened(data):
    envelope = msgpack.unpackb(data)
    assert envelope["checksum"] == xxhash.xxh3_64_intdigest(envelope["body"])
    return msgpack.unpackb(envelope["body"], strict_map_key=False)


def live_manifest(shelf):
    catalog = opened(shelf.catalog())
    (version,) = (version for version in catalog["versions"] if version["number"] == catalog["labels"]["live"])
    return opened(shelf.get(version["manifest"]))


def live_entry(shelf, name):
    return live_manifest(shelf)["entries"][name]


def fetched(shelf, layer, index, key):
    segment = shelf.open_segment(layer["segments"][index * len(layer["segments"]) >> layer["bits"]])
    return shelf.fetch([(segment, (layer["first_bucket"] + index) % 65536, [key])])[0]


def position(code):
    return int.from_bytes(code[:8], "big")


def as_packed(code):
    return code[::-1] if len(code) == 8 else code


def in_rows(shelf, layer, code, size):
    value = fetched(shelf, layer, position(code) >> 64 - layer["bits"], code)
    assert len(code) == 8 or not value or xxhash.xxh3_128_digest(value[size:]) == code
    return value and value[:size]


def in_pages(shelf, layer, code, size):
    number = (position(code) >> 32) * (layer["pages"] << layer["bits"]) >> 32
    page = fetched(shelf, layer, number // layer["pages"], number.to_bytes(8, "big"))
    body, stride = page[:-8], len(code) + size
    tag, crc = struct.unpack("<II", page[-8:])
    assert tag == (layer["seed"] + number + len(page)) % 2**32 and crc == google_crc32c.value(bytes(4) + page[:-4])
    count = len(body) // stride if len(code) == 8 else struct.unpack("<I", body[-4:])[0]
    records = {body[at : at + len(code)]: body[at + len(code) : at + stride] for at in range(0, count * stride, stride)}
    assert len(code) == 8 or list(map(xxhash.xxh3_128_digest, msgpack.unpackb(body[count * stride : -4]))) == [*records]
    return records.get(as_packed(code))


def in_slabs(shelf, layer, code, size):
    if not (below := [slab for slab in layer["slabs"] if slab[2] <= code]):
        return None
    index, key, first, count, shift = below[-1]
    slab, stride = fetched(shelf, layer, index, key.to_bytes(8, "big")), size + -size % 4 + 4
    start = count * stride + -(count * stride) % 8
    codes = [slab[at : at + len(code)] for at in range(start, start + (count + 8) * len(code), len(code))]
    directory = np.frombuffer(slab, "<u4", offset=start + (count + 8) * len(code))
    at = int(directory[min(position(code) - position(first) >> shift, len(directory) - 1)])
    while at + 1 < count and as_packed(codes[at + 1]) <= code:
        at += 1
    row = slab[at * stride : (at + 1) * stride]
    total = layer["seed"] + word_sum(row[:-4], 4) + word_sum(codes[at], 0) + word_sum(codes[at + 1], 0) * GOLDEN
    assert struct.pack("<I", (total & MASK) >> 32) == row[-4:] and as_packed(codes[at]) <= code
    if len(code) == 16:
        keys = msgpack.Unpacker(io.BytesIO(fetched(shelf, layer, index, (key + 1).to_bytes(8, "big"))))
        assert [xxhash.xxh3_128_digest(text) for texts in keys for text in texts] == codes[:count]
    return row[:size] if codes[at] == as_packed(code) else None


@lru_cache
def document(shelf, name):
    return opened(shelf.get(name))


@lru_cache
def split(joined, size):
    return [joined[at : at + size] for at in range(0, len(joined), size)]


def read_record(shelf, entry, code, size, log=()):
    for number, layer in reversed(list(enumerate(entry["layers"]))):
        if layer["layout"] == "log":
            for name in reversed(log):
                written, values, _, deleted = document(shelf, name)["layers"].get(layer["seed"], [b""] * 4)
                if code in split(written, len(code)):
                    return split(values, size)[split(written, len(code)).index(code)]
                if code in split(deleted, len(code)):
                    return None
            continue
        lists = [document(shelf, name) for name in layer["changes"]]
        if any(code in split(one["deleted"], len(code)) for one in lists):
            return None
        if not number or any(code in split(one["written"], len(code)) for one in lists):
            return {"rows": in_rows, "pages": in_pages, "slabs": in_slabs}[layer["layout"]](shelf, layer, code, size)
    return None


def integer_code(key):
    return (key * 0x9E3779B97F4A7C15 & MASK).to_bytes(8, "big")
