"""What every layout must do, on each store that can hold it."""

import uuid
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from kvexport.backends.connect import open_backend
from kvexport.format.codes import EVERYTHING, key_codes, within
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, Layer
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.layouts import LAYOUTS
from kvexport.tables.slabs import writer as slabs
from kvexport.tables.stored import StoredEntry

TOP = 2**64 - 1
HOMES = [
    ("pages", "rocksdb"),
    ("pages", "redis"),
    ("slabs", "lmdb"),
]
random = np.random.default_rng(0)

CODES = {
    "spread": random.integers(0, TOP, 3000, np.uint64),
    "one": np.array([1 << 63], np.uint64),
    "at the ends": np.array([0, 1, TOP - 1, TOP], np.uint64),
    "crowded": np.concatenate(
        [np.arange(2000, dtype=np.uint64) * np.uint64(2) + np.uint64(5 << 56), [np.uint64(TOP - 9)]]
    ),
    "strings": np.array([b"k%d" % number * (number % 7) for number in range(1500)], object),
}


@pytest.fixture(params=HOMES, ids="-".join)
def written(request, monkeypatch):
    """Writes records as a layer of some segments and buckets, and gives its reader."""
    name, store = request.param
    monkeypatch.setattr(slabs, "SLAB_BYTES", 10_000)
    with closing(open_backend(request.getfixturevalue(f"{store}_url"))) as backend:
        layout, shelf = LAYOUTS[name], backend.shelf("m")

        def write(form, records, segments, bits):
            load = layout.load(backend, form, Totals.of(records, form, table=True))
            blank, spans = Layer((), 70, bits, 0, layout=name, seed=TOP - 3), []
            for start in range(0, 256, 256 // segments):
                span, segment = range(start, start + 256 // segments), f"{uuid.uuid4().hex}.segment"
                ours, indexes = records[within(records.codes, span)], blank.indexes(span)
                batches = (ours[at : at + 97] for at in range(0, len(ours), 97))
                buckets = range(70 + indexes.start, 70 + indexes.stop)
                with closing(shelf.create_segment(segment, buckets)) as writer:
                    layer, count = layout.write(writer, form, replace(blank, segments=(segment,)), span, load, batches)
                    writer.seal()
                assert shelf.open_segment(segment).count() == count
                spans.append(layer)
            stored = StoredEntry(shelf, "t", Entry(form, True, layers=(Layer.join(spans),)))
            return stored, stored.fetch

        yield write


def records_of(kind, width):
    given = np.unique(CODES[kind])
    values = np.random.default_rng(width).integers(0, 256, (len(given), width), np.uint8)
    records = Records.of(given, values) if kind == "strings" else Records(given, values)
    return Form("uint8", "uint8", width, "string" if kind == "strings" else "uint64"), records[records.codes.argsort()]


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize(("width", "segments", "bits"), [(1, 1, 0), (13, 4, 2), (700, 2, 3)])
def test_a_layer_gives_what_it_was_given_and_nothing_else(written, kind, width, segments, bits):
    form, records = records_of(kind, width)
    reader, read = written(form, records, segments, bits)

    if kind == "strings":
        near = key_codes(np.array([b"x%d" % number for number in range(300)], object))
    else:
        near = np.concatenate([records.codes + np.uint64(1), records.codes - np.uint64(1), CODES["at the ends"]])
    asked = np.random.default_rng(1).permutation(np.concatenate([records.codes, records.codes[:50], near]))
    stored = dict(zip(records.codes.tolist(), records.values, strict=True))
    for codes in (asked, asked[:9], asked[:2], *(asked[at : at + 1] for at in range(min(60, len(asked))))):
        values, found = read(codes)
        assert found.tolist() == [code in stored for code in codes.tolist()]
        assert_array_equal(values, [stored.get(code, np.zeros(width, np.uint8)) for code in codes.tolist()])
        values[:], found[:] = 1, False  # They are the caller's own.

    for span in (EVERYTHING, range(1), range(5, 6), range(6, 200), range(255, 256)):
        got, expected = Records.join([Records.none(form), *reader.scan(span)]), records[within(records.codes, span)]
        assert_array_equal(got.codes, expected.codes)
        assert_array_equal(got.values, expected.values)
        assert_array_equal(got.texts, expected.texts)


def test_a_row_that_holds_the_bytes_of_a_code_is_not_taken_for_it(written):
    absent = np.array([0x0102030405060708], np.uint64)
    values = np.tile(np.concatenate([absent.view(np.uint8), absent.byteswap().view(np.uint8)]), (2, 2))
    _, read = written(Form("uint8", "uint8", 32, "uint64"), Records(np.array([1, 2], np.uint64), values), 1, 0)
    assert read(absent)[1].tolist() == [False]
