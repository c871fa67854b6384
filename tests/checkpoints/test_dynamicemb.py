import shutil

import numpy as np
import pytest

from tests.checkpoints.by_id import assert_answers, case_of, copied, entry_named
from tests.checkpoints.loading import assert_refused, load, opened


@pytest.fixture
def collection(tmp_path):
    return copied("dynamicemb_dump", tmp_path) / "model.sparse.ec"


def file_of(collection, kind, rank, size=2):
    return collection / f"item_id_{kind}.rank_{rank}.world_size_{size}"


@pytest.mark.parametrize("where", ["..", "../..", ".", "user_id_emb_keys.rank_1.world_size_2"])
def test_it_opens_from_any_level(collection, where):
    assert_answers(opened((collection / where).resolve()), case_of("dynamicemb_dump"))


def test_collections_may_share_a_tables_name(collection):
    shutil.copytree(collection, collection.with_name("model.other"))
    assert {"model.other.item_id", "model.sparse.ec.item_id"} <= load(collection.parent).keys()


def test_all_but_the_values_is_optimizer_state(collection):
    for rank, rows in enumerate([20, 25]):
        np.ones((rows, 8), np.float32).tofile(file_of(collection, "emb_opt_values", rank))
        np.arange(3).tofile(file_of(collection, "counter_keys", rank))
        np.arange(3).tofile(file_of(collection, "counter_frequencies", rank))
        (collection / f"user_id_emb_opt_values.rank_{rank}.world_size_2").touch()
    assert {entry.name: (entry.dim, entry.optimizer) for entry in opened(collection).entries} == {
        "item_id": (4, False),
        "item_id/scores": (1, True),
        "item_id/opt_values": (8, True),
        "item_id/counter_frequencies": (1, True),
        "user_id": (8, False),
        "user_id/scores": (1, True),
    }


def test_ranks_may_be_empty_and_an_empty_table_needs_its_width(collection):
    for file in collection.glob("item_id*rank_0*"):
        file.write_bytes(b"")
    assert entry_named(opened(collection), "item_id").shape == (25, 4)
    for file in collection.glob("item_id*rank_1*"):
        file.write_bytes(b"")
    assert_refused(collection, "--dim item_id=N")
    assert entry_named(opened(collection, dim="item_id=4"), "item_id").shape == (0, 4)


@pytest.mark.parametrize("kind", ["emb_keys", "emb_values", "emb_scores"])
def test_every_rank_must_be_whole(collection, kind):
    file = file_of(collection, kind, 1)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert_refused(collection, "unfinished or damaged")
    file.unlink()
    assert_refused(collection, f"{file.name} is missing")


@pytest.mark.parametrize(("rank", "size", "message"), [(0, 1, r"dumps of \[1, 2\] ranks"), (2, 2, "names a rank")])
def test_files_of_another_dump_are_refused(collection, rank, size, message):
    file_of(collection, "emb_keys", rank, size).touch()
    assert_refused(collection, message)


def test_a_table_that_was_only_begun_is_refused(collection):
    (collection / "late_opt_args.json").write_text("{}")
    assert_refused(collection, "none of that table's rows")


def test_a_stated_width_is_checked(collection):
    assert_refused(collection, "rows of 5 float32", dim="item_id=5")
