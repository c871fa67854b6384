"""The stored format, pinned by literal bytes and by a second implementation written from docs/internals/format.md."""

import struct

import msgpack
import numpy as np
import pytest
import xxhash

import kvexport
from kvexport.backends.connect import open_backend
from kvexport.format.codes import code_bytes, key_codes, numbered_codes
from kvexport.tables.slabs import writer as slabs
from kvexport.writer import shares
from tests.support.reference import MASK, integer_code, live_entry, live_manifest, opened, read_record, record_hash
from tests.support.tables import random_table, write_table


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
    assert msgpack.unpackb(shelf.catalog())["format"] == 3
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
