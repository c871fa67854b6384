"""The lowest versions that pyproject.toml declares work, and so does a DBWriter beside an old TensorFlow."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from tests.support.environments import declared, run_with

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "redis", "safetensors", "trustme"]
# Between them, they put every dependency to work.
QUICK_TESTS = [
    "tests/test_corpus.py",
    "tests/backends/test_contract.py",
    "tests/core/test_packing.py",
    "tests/cli",
    # It reads standard output alone, which the test runner of click 8.1 mixes with warnings.
    "--deselect=tests/cli/test_commands.py::test_a_week_at_the_command_line",
    "tests/lifecycle/test_resume.py",
    "tests/lifecycle/test_restore.py",
    "tests/releases/test_surface.py",
    "tests/server/test_client.py",
    "tests/server/test_lookups.py",
    "tests/snapshots",
    "tests/stores",
    "tests/writer/test_dbwriter.py",
    "tests/writer/test_precision.py",
]
TRAIN = """
import sys, numpy, tensorflow as tf, kvexport
release, url, out = sys.argv[1:]
assert tf.__version__.startswith(release + ".")

item = tf.Variable(tf.random.stateless_normal([50, 8], [0, 0]))
user = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, tf.zeros(8))
user.insert(["ann", "bo"], item[:2])
with kvexport.open_store(url) as store:
    with store.writer("m") as writer:
        writer.add("item", item, table=True)
        writer.add("half", tf.cast(item, tf.bfloat16))
        writer.add_rows("user", *user.export())

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nn.embedding_lookup(item, [3, 7]) ** 2)
    gradient = tape.gradient(loss, item)
    item.scatter_sub(gradient)
    with store.writer("m", base="live") as writer:
        writer.add_rows("item", gradient.indices, tf.gather(item, gradient.indices))
    assert store.snapshot("m").tensor("half").dtype == tf.bfloat16.as_numpy_dtype

    store.export(tf.train.Checkpoint(item=item).save(out + "/ckpt"), "saved")
numpy.savez(out + "/held.npz", item=item, user=user.lookup(tf.constant(["ann", "bo"])))
"""


def test_the_quick_tests_pass_on_the_lowest_versions(tmp_path):
    floors = declared("keras")
    assert all(">=" in requirement for requirement in floors)
    lowest = [requirement.replace(">=", "==") for requirement in floors]
    run_with([*lowest, *TEST_TOOLS], "-m", "pytest", "-q", "-p", "no:cacheprovider", *QUICK_TESTS, directory=tmp_path)


# 2.13 has the tightest limits on other packages.
@pytest.mark.parametrize("release", ["2.13", "2.16"])
def test_a_dbwriter_inside_tensorflow(release, redis_url, tmp_path):
    run_with([*declared(), f"tensorflow=={release}.*"], "-c", TRAIN, release, redis_url, tmp_path, directory=tmp_path)

    held = np.load(tmp_path / "held.npz")
    with kvexport.open_store(redis_url) as store:
        first, live = store.snapshot("m", 1), store.snapshot("m")
        assert_array_equal(live.tensor("item"), held["item"])
        assert (first.tensor("item") != held["item"]).any(axis=1).nonzero()[0].tolist() == [3, 7]
        assert_array_equal(live.lookup("user", ["ann", "bo"]).vectors, held["user"])
        assert_array_equal(live.tensor("half"), first.tensor("item").astype(live.tensor("half").dtype))
        assert live.tensor_info("half").dtype == "bfloat16"
        assert_array_equal(store.snapshot("saved").tensor("item"), held["item"])
