"""How layers are given their buckets, which choose their slots in a Redis Cluster."""

import numpy as np
import pytest

import kvexport
from tests.support.tables import as_dict, random_table, scanned, write_table

KEYS, VECTORS = random_table(40)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["lmdb", "redis"])
def test_more_buckets_than_one_segment_can_number(request, monkeypatch, backend):
    """A large cluster wants so many for each table that a few hundred small tables pass 65,536."""
    with kvexport.open_store(request.getfixturevalue(f"{backend}_url")) as store:
        monkeypatch.setattr(type(store._backend), "bucket_count", lambda *_: 1 << 14)
        with store.writer("m") as writer:
            for number in range(5):
                writer.add_rows(f"t{number}", KEYS, VECTORS + number)
        for number in range(5):
            assert np.array_equal(store.snapshot("m").lookup(f"t{number}", KEYS).vectors, VECTORS + number)


def test_small_deltas_spread_over_a_cluster(redis_cluster, cluster_url):
    with kvexport.open_store(cluster_url) as store:
        write_table(store, KEYS, VECTORS)
        for row in range(30):
            write_table(store, KEYS[[row]], -VECTORS[[row]], base="live")
        assert scanned(store.snapshot("m")) == as_dict(KEYS, [*-VECTORS[:30], *VECTORS[30:]])
    pattern = f"{cluster_url.rpartition('=')[2]}:*.segment-*"
    held = [len(node.client().keys(pattern)) for node in redis_cluster.primaries]
    assert max(held) < sum(held)
