"""What is particular to pages: those of all tables are fetched together, and some are empty or crowded."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.format.codes import integer_keys
from kvexport.tables.pages import writer


@pytest.mark.parametrize("count", [1, 3, 100])
def test_tables_of_any_widths_and_key_types_are_read_in_one_request(rocksdb_url, count):
    random, stored, asked = np.random.default_rng(count), {}, {}
    with kvexport.open_store(rocksdb_url) as store:
        with store.writer("m") as dbwriter:
            for width in (1, 9, 900):
                for kind in (int, str):
                    keys, vectors = list(map(kind, range(150))), random.standard_normal((150, width), np.float32)
                    dbwriter.add_rows(name := f"{kind.__name__}{width}", keys, vectors)
                    numbers = random.integers(300, size=count)
                    asked[name] = list(map(kind, numbers))
                    stored[name] = np.r_[vectors, np.zeros_like(vectors)][numbers], numbers < 150
        for name, rows in store.snapshot("m").lookup_many(asked).items():
            assert_array_equal(rows.vectors, stored[name][0])
            assert_array_equal(rows.found, stored[name][1])


@pytest.mark.parametrize("kind", [int, str])
def test_a_lookup_may_meet_nothing_but_an_empty_page(rocksdb_url, kind):
    with kvexport.open_store(rocksdb_url) as store:
        with store.writer("m") as dbwriter:
            dbwriter.add_rows("t", [kind(-1)], np.ones((1, 900), np.float32))
        for key in range(10):
            rows = store.snapshot("m").lookup("t", [kind(key)] * 50)
            assert not rows.found.any() and not rows.vectors.any()


def test_keys_that_would_make_a_huge_page_are_refused_with_a_way_out(rocksdb_url, monkeypatch):
    monkeypatch.setattr(writer, "MAX_VALUE_BYTES", 4000)
    keys, vectors = integer_keys(np.arange(1000, dtype=np.uint64), "int64"), np.ones((1000, 4), np.float32)
    with kvexport.open_store(rocksdb_url) as store:
        with pytest.raises(kvexport.CheckpointError, match="as strings"), store.writer("m") as dbwriter:
            dbwriter.add_rows("t", keys, vectors)
        with store.writer(
            "m",
        ) as dbwriter:
            dbwriter.add_rows("t", keys.astype(str), vectors)
        assert_array_equal(store.snapshot("m").lookup("t", keys.astype(str)).vectors, vectors)
