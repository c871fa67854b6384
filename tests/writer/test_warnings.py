"""What a writer may do, but is more likely to have done by mistake."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.tables import random_table, write_table

KEYS, VECTORS = random_table(20)


@pytest.fixture
def store(lmdb):
    return lmdb


@pytest.mark.parametrize("has_live", [False, True])
def test_a_delta_that_takes_a_staged_version_live(store, has_live):
    if has_live:
        write_table(store, KEYS, VECTORS)
    staged = write_table(store, KEYS, -VECTORS, stage=True).version
    assert not write_table(store, KEYS[:1], VECTORS[:1], base=staged, stage=True).warnings
    report = write_table(store, KEYS[:1], VECTORS[:1], base=staged)
    assert report.live
    assert report.warnings == [f"this delta lies over version {staged}, so all of that staged version is live too"]


def test_a_delta_that_adds_a_table(store):
    assert not write_table(store, KEYS, VECTORS, name="user").warnings
    assert not write_table(store, KEYS, -VECTORS, name="user", base="live").warnings
    (warning,) = write_table(store, KEYS, VECTORS, name="users", base="live").warnings
    assert "adds the table 'users', which its base lacks" in warning
    assert set(store.snapshot("m").tables) == {"user", "users"}


def test_a_delta_to_one_of_two_tied_tables(store):
    store.export(Path(__file__).parents[1] / "corpus" / "torch_state_dict" / "model", "m")
    row = store.snapshot("m").lookup("user_emb.weight", [0]).vectors + 1
    with store.writer("m", base="live", stage=True) as both:
        both.add_rows("user_emb.weight", [0], row)
        both.add_rows("decoder.weight", [0], row)
    assert not both.report.warnings
    (warning,) = write_table(store, [0], row, name="user_emb.weight", base="live").warnings
    assert "'user_emb.weight' was tied to 'decoder.weight'" in warning


def test_a_row_whose_norm_overflows_is_still_finite(store):
    assert not write_table(store, [1], np.full((1, 4), 1e30, np.float32)).warnings
