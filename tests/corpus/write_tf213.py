"""Writes the `*tf213*` cases, with answers from TensorFlow's own reader and from the live tables.

Run it with `tensorflow-cpu==2.13.*` and tensorflow-recommenders-addons 0.7.0. That release's wheel is built for
TensorFlow 2.15 and crashes on 2.13, so compile its `_cuckoo_hashtable_ops.so` from source against 2.13. The build
that wrote these cases left out TFRA's tables for fixed widths, which differ only in how rows lie in memory.
"""

import hashlib
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_recommenders_addons as tfra
from tensorflow_recommenders_addons import dynamic_embedding as de

HERE = Path(__file__).resolve().parent
IDS = np.array([0, -1, 2**53 + 1, 2**63 - 1, -(2**63), *range(100, 135)], np.int64)
WORDS = np.array([b"", "naïve 東京".encode(), b"x" * 200, *(b"word%d" % n for n in range(37))], object)
LABELS = np.linspace(0, 1, len(IDS), dtype=np.float32)[:, None]


def digest(data):
    return hashlib.sha256(data).hexdigest()


@contextmanager
def case(name):
    """Paths are relative, so that no checkpoint records this machine's."""
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name / "model").mkdir(parents=True)
    os.chdir(HERE / name)
    tf.keras.backend.clear_session()
    tf.keras.utils.set_random_seed(213)
    yield
    os.chdir(HERE)


def describe_tensor(name, value, optimizer):
    value = np.asarray(value)
    about = {"name": name, "shape": list(value.shape), "optimizer_state": optimizer}
    if value.dtype.kind in "OS":
        return {**about, "dtype": "string", "values": [text.decode() for text in value.ravel()]}
    return {**about, "dtype": value.dtype.name, "sha256": digest(value.tobytes())}


def describe_table(name, keys, values, optimizer):
    keys, values = np.asarray(keys), np.asarray(values).reshape(len(keys), -1)
    rows = sorted(zip(keys.tolist(), values, strict=True), key=lambda row: row[0])
    words = keys.dtype == object
    expected = {
        "name": name,
        "key_type": "string" if words else "int64",
        "dtype": values.dtype.name,
        "dim": values.shape[1],
        "rows": len(rows),
        "optimizer_state": optimizer,
        "sample": {
            "keys": [key.decode() if words else key for key, _ in rows[::9]],
            "vectors": [row.astype(np.float64).tolist() for _, row in rows[::9]],
        },
        "absent_keys": ["absent"] if words else [-7, 2**53],
    }
    digests = {
        "sha256_keys_sorted": digest(b"\n".join(key if words else b"%d" % key for key, _ in rows)),
        "sha256_rows_sorted_by_key": digest(b"".join(row.tobytes() for _, row in rows)),
    }
    return expected, digests


def write_answers(prefix, note, tables, is_state, libraries=""):
    """`tables` maps each name to its keys, its values and whether it is optimizer state."""
    reader = tf.train.load_checkpoint(prefix)
    names = sorted(reader.get_variable_to_shape_map())
    tensors = [name for name in names if not name.endswith(("-keys", "-values", "OBJECT_GRAPH"))]
    described = {name: describe_table(name, *table) for name, table in sorted(tables.items())}
    expected = {
        "source": "model",
        "written_by": f"{libraries}tensorflow {tf.__version__}",
        "tensors": [describe_tensor(name, reader.get_tensor(name), is_state(name)) for name in tensors],
        "tables": [table for table, _ in described.values()],
    }
    about = {"note": note, "tables": {name: digests for name, (_, digests) in described.items()}}
    for name, content in (("expected.json", expected), ("about.json", about)):
        Path(name).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tfra_answers(prefix, note, tables, is_state):
    named = {name.replace("/", "_"): table for name, table in tables.items()}
    write_answers(prefix, note, named, is_state, f"tensorflow-recommenders-addons {tfra.__version__}, ")


def keras_with_lookup_tables():
    model = tf.keras.Sequential([tf.keras.layers.Embedding(40, 4, name="user"), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.Adam(), "mse")
    model.fit(np.arange(40), LABELS, epochs=2, verbose=0)
    vocabulary = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    vocabulary.insert(WORDS, np.arange(len(WORDS)))
    scores = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, 7, 8, initial_num_buckets=64)
    scores.insert(IDS, LABELS[:, 0])
    scores.remove(IDS[-3:])
    prefix = tf.train.Checkpoint(net=model, opt=model.optimizer, vocabulary=vocabulary, scores=scores).save(
        "model/ckpt"
    )
    tables = {
        "net/layer_with_weights-0/embeddings/.ATTRIBUTES/VARIABLE_VALUE": (np.arange(40), model.weights[0], False),
        "vocabulary": (*vocabulary.export(), False),
        "scores": (IDS[:-3], scores.lookup(IDS[:-3]), False),
    }
    note = "Keras with an optimizer that is not named `optimizer`, a MutableHashTable and a DenseHashTable."
    write_answers(prefix, note, tables, lambda name: name.startswith("opt/"))


def trained_tfra_model(key_dtype, keys, saver=None):
    creator = de.CuckooHashTableCreator(saver=saver)
    layer = de.keras.layers.Embedding(4, key_dtype, devices=["/CPU:0"] * 2, name="user", kv_creator=creator)
    model = tf.keras.Sequential([tf.keras.Input((), dtype=key_dtype), layer, tf.keras.layers.Dense(1)])
    model.compile(de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adam()), "mse")
    model.fit(tf.constant(keys, key_dtype), LABELS, epochs=2, verbose=0)
    slots = [model.optimizer.get_slot(layer.shadow, name).params for name in ("m", "v")]
    return model, {table.name: (*table.export(), table is not layer.params) for table in [layer.params, *slots]}


def is_keras_state(name):
    return "optimizer/" in name


def tfra_in_bundle():
    model, tables = trained_tfra_model(tf.string, WORDS)
    prefix = tf.train.Checkpoint(model=model).save("model/ckpt")
    write_tfra_answers(prefix, "String keys in the bundle, with a legacy Keras optimizer.", tables, is_keras_state)


def tfra_in_files():
    model, tables = trained_tfra_model(tf.int64, IDS, de.FileSystemSaver())
    model.save("model", options=tf.saved_model.SaveOptions(namespace_whitelist=["TFRA"]))
    write_tfra_answers("model/variables/variables", "A SavedModel with FileSystemSaver.", tables, is_keras_state)


def tfra_in_graph_mode():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        options = {"initializer": tf.random_normal_initializer(seed=1), "dim": 4}
        user = de.get_variable("user", restrict_policy=de.FrequencyRestrictPolicy, **options)
        wide = de.get_variable("user_linear", **options)
        looked_up = [de.embedding_lookup(table, IDS, name=table.name) for table in (user, wide)]
        optimizer = de.DynamicEmbeddingOptimizer(tf.compat.v1.train.FtrlOptimizer(0.1))
        train = optimizer.minimize(tf.reduce_sum((tf.add_n(looked_up) - LABELS) ** 2))
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(train)
        slots = [slot for table in (user, wide) for slot in table.get_slot_variables(optimizer)]
        plain = [user, wide, user.restrict_policy.status]
        tables = {table.name: (*session.run(table.export()), table in slots) for table in plain + slots}
        prefix = tf.compat.v1.train.Saver(save_relative_paths=True).save(
            session, "model/model.ckpt", 1, write_meta_graph=False
        )
    note = "Graph mode, with a restrict policy's table, and a table named like a slot of another."
    write_tfra_answers(prefix, note, tables, lambda name: "Ftrl" in name)


if __name__ == "__main__":
    writers = {
        "tf213_keras_lookup": keras_with_lookup_tables,
        "tfra_tf213_bundle": tfra_in_bundle,
        "tfra_tf213_saved_model_files": tfra_in_files,
        "tfra_tf213_graph_mode": tfra_in_graph_mode,
    }
    for case_name, write in writers.items():
        with case(case_name):
            write()
