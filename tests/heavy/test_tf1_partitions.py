"""TensorFlow itself partitions tables, looks them up, and saves them with their graph."""

import numpy as np
import pytest

from tests.checkpoints.loading import load, opened

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
IDS = np.arange(23)


@pytest.mark.parametrize("resource", [False, True])
def test_the_graph_shows_how_ids_were_spread(tmp_path, resource):
    import tensorflow.compat.v1 as tf

    def variable(name, *width):
        partitioner = tf.fixed_size_partitioner(4)
        return tf.get_variable(name, (len(IDS), *width), partitioner=partitioner, use_resource=resource)

    with tf.Graph().as_default(), tf.Session() as session:
        ids, both = tf.placeholder(tf.int64, [None]), variable("both", 3)
        rows = {
            "default": tf.nn.embedding_lookup(variable("default", 3), ids),
            "item_bias": tf.nn.embedding_lookup(variable("item_bias"), ids),
            "div": tf.nn.embedding_lookup(variable("div", 3), ids, "div"),
            "joined": tf.gather(tf.convert_to_tensor(variable("joined", 3)), ids),
            "w": tf.matmul(tf.one_hot(ids, len(IDS)), tf.convert_to_tensor(variable("w", 3))),
        }
        tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(rows["default"]))
        tf.nn.embedding_lookup(both, ids, "div"), tf.nn.embedding_lookup(both, ids, "mod"), variable("unused", 3)
        session.run(tf.global_variables_initializer())
        answers = session.run(rows, {ids: IDS})
        tf.train.Saver().save(session, str(tmp_path / "model.ckpt"))

    assert {finding.entry for finding in opened(tmp_path).findings if finding.kind == "refusal"} == {"both", "unused"}
    for options in ({}, {"partition_strategy": "div"}, {"partition_strategy": "mod"}):
        tables = load(tmp_path, **options)
        assert [name for name in answers if not np.array_equal(tables[name], answers[name])] == []
