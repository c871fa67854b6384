"""The expected values are those of Google's own FarmHash."""

import hashlib

import numpy as np

from kvexport.core.fingerprint import fingerprints


def test_texts_of_every_length():
    assert fingerprints([b"Hello"]).tolist() == [15404698994557526151]
    texts = [hashlib.shake_128(b"%d" % size).digest(size) for size in range(300)]
    assert fingerprints(texts).sum(dtype=np.uint64) == 0xB427CD0BCCE2E08F
