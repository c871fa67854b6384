"""Damaged slabs, pages, batches and replies give right rows or an error. Under a sanitizer, no read strays either.

Each damaged value is an allocation of its own, so that the sanitizer knows where it ends. KVEXPORT_TEST_DAMAGE sets the
number of rounds.
"""

import io
import os
import struct
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import google_crc32c
import hiredis
import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

import kvexport
from kvexport.core.buffers import Guard, LayerError
from kvexport.core.lookup import Table
from kvexport.core.replies import ProtocolError, read_arrays
from kvexport.core.runs import Pages, Rows, Slabs
from kvexport.format.batch import Batch
from kvexport.format.codes import key_codes, stride_of
from tests.support.runs import Entry, rows_of

ROUNDS = 4 * int(os.environ.get("KVEXPORT_TEST_DAMAGE", 120))
VALUES = np.random.default_rng(0).integers(1, 256, (60, 37), np.uint8)
KEYS = {
    "integers": np.arange(90) * 7,
    "strings": np.array([b"key %d" % number for number in range(90)], object),
    "numbers": np.arange(90),
}
ANSWERS = np.r_[VALUES, np.zeros((30, 37), np.uint8)]


def only_layer(url, kind):
    with kvexport.open_store(url) as store:
        with store.writer("m") as writer:
            writer.add("t", VALUES, table=True) if kind == "numbers" else writer.add_rows("t", KEYS[kind][:60], VALUES)
        return store.snapshot("m")._contents.entries["t"].layers[0]


def table_over(run, kind):
    entry = Entry(16 if kind == "strings" else 8, 37, run)
    return Table(np.uint8, 37, matrix=entry, rows=60) if kind == "numbers" else Table(np.uint8, 37, keyed=entry)


def damaged(random, data):
    data, at, size = bytearray(data), random.integers(len(data)), random.integers(1, 200)
    match random.integers(5):
        case 0:
            data[at] ^= 1 << random.integers(8)
        case 1:
            data[at : at + size] = random.bytes(len(data[at : at + size]))
        case 2:
            data[at : at + size] = bytes([random.choice([0, 255])]) * len(data[at : at + size])
        case 3:
            del data[at:]
        case 4:
            del data[at : at + size]
    return bytes(data)


def outcome(table, kind, places, fetch=None):
    try:
        rows, found = rows_of(table, KEYS[kind][places], fetch=fetch)
    except LayerError:
        return "refused"
    assert_array_equal(found, places < 60)
    assert_array_equal(rows, ANSWERS[places])
    return "right"


@pytest.mark.parametrize("kind", KEYS)
def test_damaged_slabs_and_wrong_descriptions_of_them(lmdb_url, kind):
    run, random, seen = only_layer(lmdb_url, kind), np.random.default_rng(0), Counter()
    (slab,), size = run.layer.slabs, run.form.code.itemsize
    (whole,) = run.shelf.fetch([(*run.bucket(slab.index), [slab.key.to_bytes(8, "big")])])
    for number in range(ROUNDS):
        data, count, shift, segment = damaged(random, whole), slab.records, slab.shift, SimpleNamespace(whole=Guard())
        segment.whole.cold = number % 7 == 0
        if number % 5 == 0:
            data, count, shift = whole, random.choice([count, 0, 1, 59, 61, 2**31, 2**62]), random.integers(-1, 70)
        described = np.frombuffer(data, np.uint8).copy(), segment, slab.first, int(count), int(shift)
        try:
            slabs = Slabs(size, 37, run.layer.seed, stride_of(60) * (kind == "numbers"), [described])
        except LayerError:
            continue
        for places in (np.arange(90), *random.integers(90, size=(4, 1))):
            seen[outcome(table_over(slabs, kind), kind, places)] += 1
        with suppress(LayerError):
            slabs.copy(0, slabs.place(0, 0), np.empty(count, run.form.code), values := np.empty((count, 37), np.uint8))
            assert {row.tobytes() for row in values} == {row.tobytes() for row in VALUES}
    assert min(seen["refused"], seen["right"]) > ROUNDS / 4


@pytest.mark.parametrize("kind", KEYS)
def test_damaged_and_exchanged_pages(rocksdb_url, kind):
    run, random = only_layer(rocksdb_url, kind), np.random.default_rng(0)
    table = table_over(run.compiled, kind)

    def fetch(probes):
        pages = run.shelf.fetch(probes)
        page = pages[at := random.integers(len(pages))]
        while pages[at] == page:
            pages[at] = [damaged(random, page), damaged(random, page), None, page + page, pages[at - 1]][
                random.integers(5)
            ]
        return pages

    assert outcome(table, kind, np.arange(90), run.shelf.fetch) == "right"
    assert {outcome(table, kind, np.arange(90), fetch) for _ in range(ROUNDS)} == {"refused"}


@pytest.mark.parametrize("kind", ["integers", "strings"])
def test_nonsense_that_passes_a_pages_checksum_or_has_none(kind):
    random, size, seen = np.random.default_rng(0), key_codes(KEYS[kind]).itemsize, Counter()

    def sealed():
        body = random.bytes(random.integers(300)) + struct.pack("<I", random.choice([0, 1, 5, 6, 2**32 - 1]))
        tagged = body[: random.choice([len(body), len(body), 2])]
        tagged += struct.pack("<I", len(tagged) + 8)
        return tagged + struct.pack("<I", google_crc32c.value(bytes(4) + tagged))

    for _ in range(ROUNDS):
        for run, reply in (Pages(size, 37, 0, 1, [(None, 0)]), sealed()), (Rows(size, 37, [(None, 0)]), sealed()[:36]):
            seen[outcome(table_over(run, kind), kind, np.array([70]), lambda probes, reply=reply: [reply])] += 1
    assert seen["refused"] >= ROUNDS and seen["right"]


@pytest.mark.parametrize("kind", ["integers", "strings"])
def test_damaged_batches_and_those_whose_parts_do_not_fit(lmdb, lmdb_url, kind):
    only_layer(lmdb_url, kind)
    with lmdb.stream("m") as stream:
        stream.add_rows("t", KEYS[kind][:20], VALUES[:20] ^ 1, step=1)
        stream.delete_rows("t", KEYS[kind][20:30])
    stored, random = lmdb.snapshot("m")._contents.entries["t"], np.random.default_rng(0)
    shelf, seed, (name,) = stored.shelf, stored.entry.log_layer.seed, stored.entry.log_layer.batches
    whole, part = shelf.get(name), Batch.load(shelf, name).layers[seed]
    for number in range(ROUNDS // 8):
        if number % 2:
            while (data := damaged(random, whole)) == whole:
                pass
            shelf.put(name, [data], durable=False)
        else:
            field = random.choice(["written", "values", "deleted", "texts"])
            wrong = [*part.texts, b"more"] if field == "texts" else getattr(part, field)[: -random.integers(1, 8)]
            Batch(name, {seed: replace(part, **{field: wrong})}).store(shelf)
        snapshot = kvexport.open_store(lmdb_url).snapshot("m")
        with pytest.raises(kvexport.StoreError):
            snapshot.lookup("t", KEYS[kind])
        with pytest.raises(kvexport.StoreError):
            list(snapshot.scan("t"))


def random_replies(random, sizes):
    def value():
        return None if random.integers(5) == 0 else (b"\r\n$-1" + random.bytes(size := random.choice(sizes)))[:size]

    return [
        [value() for _ in range(random.integers(9))] if random.integers(4) else b"-MOVED 7 127.0.0.1:1"
        for _ in range(random.integers(1, 5))
    ]


def on_the_wire(reply):
    if isinstance(reply, bytes):
        return reply + b"\r\n"
    values = [b"$-1\r\n" if value is None else b"$%d\r\n%b\r\n" % (len(value), value) for value in reply]
    return b"*%d\r\n%b" % (len(reply), b"".join(values))


def received(random, count, data, most):
    source = io.BytesIO(data)
    replies = read_arrays(count, lambda room: source.readinto(room[: random.integers(1, most + 1)]))
    return [reply if isinstance(reply, bytes) else list(reply) for reply in replies], source.tell()


@pytest.mark.parametrize(("sizes", "most"), [([0, 1, 9, 10], 2), ([0, 1, 560, 30_000, 65_520, 200_000], 100_000)])
def test_replies_are_the_same_however_they_arrive(sizes, most):
    random = np.random.default_rng(0)
    for _ in range(ROUNDS // 4):
        data = b"".join(map(on_the_wire, replies := random_replies(random, sizes)))
        assert received(random, len(replies), data, most) == (replies, len(data))


def test_a_block_may_end_at_any_byte_of_a_reply():
    for size in range(65_480, 65_540):
        replies = [[bytes(size), None, b"value"], b"+OK", [b""]]
        source = io.BytesIO(b"".join(map(on_the_wire, replies)))
        first, line, last = read_arrays(3, source.readinto)
        assert [list(first), line, list(last)] == replies


def test_damaged_replies_are_refused_or_read_as_hiredis_reads_them():
    random, seen = np.random.default_rng(0), Counter()
    for _ in range(4 * ROUNDS):
        count = len(replies := random_replies(random, [0, 3, 40, 300]))
        data = damaged(random, b"".join(map(on_the_wire, replies)))
        try:
            replies, size = received(random, count, data, 500)
        except ProtocolError:
            seen["refused"] += 1
            continue
        seen["read"] += 1
        (reference := hiredis.Reader()).feed(data[:size])
        for reply, expected in [(reply, reference.gets()) for reply in replies]:
            assert reply == expected if isinstance(reply, list) else isinstance(expected, bytes | hiredis.ReplyError)
        assert reference.gets() is False
    assert min(seen["refused"], seen["read"]) > ROUNDS / 4


@pytest.mark.parametrize(
    "data",
    [
        *(b"*-1\r\n", b"*\r\n", b"*999999999\r\n", b"*0\r\n*0\r\n", b":1\r\n", b"*1\r\n*0\r\n", b"*0\n\n"),
        *(b"*1\r\n$%b\r\nab\r\n" % size for size in (b"1", b"3", b"-2", b"-12", b"99999999", b"%d" % (2**64 + 2))),
        b"-" * 100_000 + b"\r\n",
    ],
    ids=lambda data: repr(data[:30]),
)
def test_replies_that_break_the_protocol(data):
    with pytest.raises(ProtocolError):
        read_arrays(1, io.BytesIO(data).readinto)


def test_a_source_cannot_claim_more_bytes_than_fit():
    with pytest.raises(ProtocolError):
        read_arrays(1, lambda room: len(room) + 1)
