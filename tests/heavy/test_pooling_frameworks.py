"""Pooled lookups against the frameworks' own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kvexport

pytestmark = pytest.mark.heavy

RNG = np.random.default_rng(0)
MATRIX = RNG.standard_normal((50, 8)).astype(np.float32)
LENGTHS = [3, 0, 1, 17, 0, 4]
BAGS = [RNG.integers(0, 50, length).tolist() for length in LENGTHS]
WEIGHTS = [RNG.uniform(0.1, 2, length).tolist() for length in LENGTHS]
IDS, FLAT_WEIGHTS = np.concatenate(BAGS).astype(np.int64), np.concatenate(WEIGHTS).astype(np.float32)


def pooled(url, combiner, weighted):
    with kvexport.open_store(url) as store:
        with store.writer("m") as writer:
            writer.add("emb", MATRIX)
        return store.snapshot("m").lookup("emb", BAGS, combiner=combiner, weights=WEIGHTS if weighted else None).vectors


@pytest.mark.parametrize(("combiner", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
def test_as_embedding_bag(lmdb_url, combiner, weighted):
    import torch

    offsets = torch.tensor([0, *LENGTHS[:-1]]).cumsum(0)
    weights = torch.tensor(FLAT_WEIGHTS) if weighted else None
    expected = torch.nn.functional.embedding_bag(
        torch.tensor(IDS), torch.tensor(MATRIX), offsets, mode=combiner, per_sample_weights=weights
    )
    assert_allclose(pooled(lmdb_url, combiner, weighted), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_as_embedding_lookup_sparse(lmdb_url, combiner, weighted):
    import tensorflow as tf

    ids, weights = (tf.RaggedTensor.from_row_lengths(flat, LENGTHS).to_sparse() for flat in (IDS, FLAT_WEIGHTS))
    expected = tf.nn.embedding_lookup_sparse(tf.constant(MATRIX), ids, weights if weighted else None, combiner)
    assert_allclose(pooled(lmdb_url, combiner, weighted), expected.numpy(), atol=1e-5)
