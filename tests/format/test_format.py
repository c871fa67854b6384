"""The stored format, pinned by literal bytes and by a second implementation written from docs/internals/format.md."""

import io
import struct

import google_crc32c
import msgpack
import numpy as np
import pytest
import xxhash

import kvexport
from kvexport.backends.connect import open_backend
from kvexport.format.codes import code_bytes, key_codes, numbered_codes
from kvexport.tables.slabs import writer as slabs
from kvexport.writer import shares
from tests.support.tables import random_table, write_table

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
    assert envelope["format"] == 3
    assert envelope["checksum"] == xxhash.xxh3_64_intdigest(envelope["body"])
    return msgpack.unpackb(envelope["body"])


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


def read_record(shelf, entry, code, size):
    for number, layer in reversed(list(enumerate(entry["layers"]))):
        lists = [opened(shelf.get(name)) for name in layer["changes"]]
        written, deleted = (
            any(one[kind].startswith(code, at) for one in lists for at in range(0, len(one[kind]), len(code)))
            for kind in ("written", "deleted")
        )
        if deleted:
            return None
        if written or not number:
            return {"rows": in_rows, "pages": in_pages, "slabs": in_slabs}[layer["layout"]](shelf, layer, code, size)
    return None


def integer_code(key):
    return (key * 0x9E3779B97F4A7C15 & MASK).to_bytes(8, "big")


def test_codes_are_these_bytes():
    assert code_bytes(key_codes(np.array([1, -1]))).tobytes().hex() == "9e3779b97f4a7c1561c8864680b583eb"
    assert code_bytes(key_codes(np.array([b""], object))).tobytes().hex() == "99aa06d3014798d86001c324468d497f"
    assert code_bytes(numbered_codes(np.array([0, 2]), 3)).tobytes().hex() == "00" * 8 + "aa" * 8


def test_a_reader_written_from_the_manual_finds_rows_through_a_delta(store_url, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2000)
    monkeypatch.setattr(shares, "SHARE_BYTES", 2000)
    keys, vectors = random_table(400, 3, dtype=np.float16)
    words = [f"né {key}".encode() for key in keys]
    with kvexport.open_store(store_url) as store:
        write_table(store, keys[:300], vectors[:300])
        with store.writer("m", base="live") as writer:
            writer.add_rows("t", keys[:1], -vectors[:1])
            writer.delete_rows("t", keys[1:2])
            writer.add_rows("words", words[:300], vectors[:300])
    codes, given = list(map(integer_code, keys.tolist())), [row.tobytes() for row in vectors[:300]]
    rows = [(-vectors[0]).tobytes(), None, *given[2:], *[None] * 100]

    shelf = open_backend(store_url).shelf("m")
    entry = live_entry(shelf, "t")
    assert len(entry["layers"]) == 2
    assert [read_record(shelf, entry, code, 6) for code in codes] == rows
    digest = sum(record_hash(code, row) for code, row in zip(codes, rows, strict=True) if row)
    assert entry["totals"]["digest"] == digest & MASK
    entry = live_entry(shelf, "words")
    assert [read_record(shelf, entry, xxhash.xxh3_128_digest(word), 6) for word in words] == given + [None] * 100


@pytest.mark.parametrize(
    ("dtype", "row", "stored"),
    [
        ("int8", [254, -2, 0], struct.pack("<f3b", 2, 127, -1, 0)),
        ("int4", [-1, 29, 3], struct.pack("<2e2B", 2, -1, 0xF0, 0x02)),
    ],
)
def test_an_encoded_row_is_these_bytes(lmdb_url, dtype, row, stored):
    write_table(kvexport.open_store(lmdb_url), [7], np.float32([row]), dtype=dtype)
    shelf = open_backend(lmdb_url).shelf("m")
    assert read_record(shelf, live_entry(shelf, "t"), integer_code(7), len(stored)) == stored


def test_a_key_map_leads_from_an_id_to_a_numbered_row(lmdb_url):
    with kvexport.open_store(lmdb_url).writer("m") as writer:
        writer.add("emb", np.float32([[1], [2], [3]]))
        writer.add_keys("emb", [70, 80, 90])
    shelf = open_backend(lmdb_url).shelf("m")
    key_map = live_manifest(shelf)["key_maps"]["emb"]
    (number,) = struct.unpack("<q", read_record(shelf, live_entry(shelf, key_map["vocabulary"]), integer_code(90), 8))
    code = (number * (MASK // 3)).to_bytes(8, "big")
    assert read_record(shelf, live_entry(shelf, key_map["matrix"]), code, 4) == struct.pack("<f", 3)
    assert msgpack.unpackb(shelf.catalog())["requires"] == ["key-maps", "packed"]


def test_an_unknown_feature_is_refused_by_name(lmdb_url):
    write_table(store := kvexport.open_store(lmdb_url), *random_table(3))
    shelf = open_backend(lmdb_url).shelf("m")
    shelf.swap_catalog(shelf.catalog(), msgpack.packb(msgpack.unpackb(shelf.catalog()) | {"requires": ["telepathy"]}))
    with pytest.raises(kvexport.StoreError, match="requires 'telepathy', which this kvexport lacks; upgrade"):
        store.prune("m", keep=0)


@pytest.mark.parametrize("document", ["catalog", "manifest"])
def test_a_newer_format_is_refused_by_name(store_url, document):
    write_table(kvexport.open_store(store_url), *random_table(3))
    shelf = open_backend(store_url).shelf("m")
    newer = msgpack.packb({"format": 4, "body": {"laid out": "otherwise"}})
    if document == "catalog":
        shelf.swap_catalog(shelf.catalog(), newer)
    else:
        shelf.put(opened(shelf.catalog())["versions"][0]["manifest"], [newer])
    with pytest.raises(kvexport.StoreError, match=r"stored format 4.*up to 3; upgrade"):
        kvexport.open_store(store_url).snapshot("m")
