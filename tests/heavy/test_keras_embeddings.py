"""Keras itself quantises an Embedding or gives it a LoRA update, and says what its vectors are."""

import numpy as np
import pytest

import kvexport

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
USERS = ["ann", "bo", "someone new"]


def model_with(lora=None, quantised=None, shape=(), **how):
    import keras

    ids = keras.Input(shape, dtype="string")
    rows = keras.layers.StringLookup(vocabulary=USERS[:2], name="user_id")(ids)
    model = keras.Model(ids, keras.layers.Embedding(3, 6, name="user", **lora or {})(rows))
    if lora:
        model.get_layer("user").lora_embeddings_b.assign(np.arange(12, dtype=np.float32).reshape(2, 6) / 10)
    if quantised:
        model.quantize(quantised, **how)
    return model


def saves_of(model, directory):
    model.export(directory / "saved", verbose=False)
    model.save(directory / "model.keras")
    return directory / "saved", directory / "model.keras"


@pytest.mark.parametrize(
    ("lora", "quantised", "shape"),
    [
        ({"lora_rank": 2}, None, ()),
        ({"lora_rank": 2, "lora_alpha": 5}, None, (1,)),
        (None, "int8", ()),
        ({"lora_rank": 2, "lora_alpha": 5}, "int8", (1,)),
    ],
)
def test_the_models_vectors_are_served_by_id(tmp_path, lmdb, lora, quantised, shape):
    import tensorflow as tf

    model = model_with(lora, quantised, shape)
    vectors = model(tf.reshape(USERS, (-1, *shape))).numpy().reshape(3, 6)
    for source in saves_of(model, tmp_path):
        assert lmdb.export(source, source.stem).live
        found = lmdb.snapshot(source.stem).lookup("user_id", USERS, missing="default").vectors
        is_rounded = lora and quantised and source.suffix  # Keras quantises the sum again when it saves it.
        np.testing.assert_allclose(found, vectors, atol=abs(vectors).max() / 127 if is_rounded else 1e-6)


@pytest.mark.parametrize("block_size", [None, 2])
def test_int4_is_refused(tmp_path, lmdb, block_size):
    import keras

    model = model_with(quantised="int4", config=keras.quantizers.Int4QuantizationConfig(block_size=block_size))
    for source in saves_of(model, tmp_path):
        with pytest.raises(kvexport.CheckpointError, match="before quantize"):
            lmdb.export(source, "m")


def test_an_update_without_the_graph_is_refused(tmp_path, lmdb):
    import tensorflow as tf

    tf.train.Checkpoint(model=model_with({"lora_rank": 2})).write(str(tmp_path / "ckpt"))
    with pytest.raises(kvexport.CheckpointError, match="lora_alpha"):
        lmdb.export(tmp_path / "ckpt", "m")


def test_ids_for_a_table_that_the_model_computes_are_asked_for(tmp_path, lmdb):
    import keras

    class Unit(keras.layers.Embedding):
        def call(self, rows):
            return keras.ops.take(keras.ops.normalize(self.embeddings), rows, axis=0)

    ids = keras.Input((), dtype="string")
    model = keras.Model(ids, Unit(3, 6, name="user")(keras.layers.StringLookup(vocabulary=USERS[:2])(ids)))
    model.export(tmp_path / "saved", verbose=False)
    with pytest.raises(kvexport.CheckpointError, match="computes its table"):
        lmdb.export(tmp_path / "saved", "m")
