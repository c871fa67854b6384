import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.checkpoints.loading import assert_refused, assert_same, load
from tests.checkpoints.weights.saving import floats, only_table, refusals, saved
from tests.support.bundles import write_bundle

ROWS, WEIGHTS, MAPPING = floats(3, 4), floats(5, seed=1).astype(np.float64), np.int32([2, 0, 0, 1, 2])
CODES = np.int8([[127, -64, 3, 0], [1, 2, -127, 8], [0, 0, 0, 0]])


@pytest.mark.parametrize("beside", [{"config": {"model_type": "model2vec"}}, {"tokenizer": {}}])
@pytest.mark.parametrize(
    ("tensors", "vectors"),
    [
        ({"weights": WEIGHTS[:3]}, ROWS * WEIGHTS[:3, None]),
        ({"mapping": MAPPING}, ROWS[MAPPING]),
        ({"mapping": MAPPING, "weights": WEIGHTS}, ROWS[MAPPING] * WEIGHTS[:, None]),
    ],
)
def test_model2vec_has_a_vector_for_each_token(tmp_path, beside, tensors, vectors):
    source = saved(tmp_path / "model.safetensors", {"embeddings": ROWS, **tensors}, **beside)
    assert_array_equal(only_table(source)[1], vectors.astype(np.float32), strict=True)


def test_model2vecs_file_alone_is_asked_about_and_a_larger_model_is_not(tmp_path):
    tensors = {"embeddings": ROWS, "weights": WEIGHTS[:3]}
    assert "model2vec" in refusals(saved(tmp_path / "model.safetensors", tensors))["embeddings"]
    assert_same(load(saved(tmp_path / "model.safetensors", tensors | {"bias": ROWS})), tensors | {"bias": ROWS})


@pytest.mark.parametrize("row", [-1, 3])
def test_a_mapping_to_no_row_is_refused(tmp_path, row):
    tensors = {"embeddings": ROWS, "mapping": np.int32([0, row])}
    assert_refused(saved(tmp_path / "model.safetensors", tensors, tokenizer={}), "names a row")


@pytest.mark.parametrize("scale", [np.float32([0.5]), np.float32([[1], [2], [3]])])
def test_transformers_scale_is_applied_also_to_a_table_in_shards(tmp_path, scale):
    codes = ROWS.astype(ml_dtypes.float8_e4m3fn)
    tensors = {"emb.shard_0.weight": codes[:2], "emb.shard_1.weight": codes[2:], "emb.weight_scale": scale}
    assert_array_equal(only_table(saved(tmp_path / "m.safetensors", tensors))[1], codes.astype(np.float32) * scale)


def test_deeprecs_scale_is_applied_to_an_ordinary_variable(tmp_path):
    source = write_bundle(tmp_path / "m", {"emb/int8_data": CODES, "emb/int8_scale": ROWS[0]})
    assert_array_equal(only_table(source)[1], CODES * ROWS[0])


@pytest.mark.parametrize(
    "beside", [{"SCB": ROWS[:, 0]}, {"scales": ROWS, "biases": ROWS}, {"weight_scale": ROWS[:, :2]}]
)
def test_other_quantised_tables_are_refused_and_other_layers_are_not(tmp_path, beside):
    layer = {"weight": CODES, **beside}
    tensors = {f"{module}.{name}": one for module in ("embed", "embed_proj", "mlp") for name, one in layer.items()}
    assert refusals(saved(tmp_path / "m.safetensors", tensors)).keys() == {"embed.weight"}


def keras_weights(path, group, *variables):
    with h5py.File(path / "m.weights.h5", "w") as file:
        file.update({f"{group}/vars/{number}": values for number, values in enumerate(variables)})
    return path / "m.weights.h5"


@pytest.mark.parametrize("group", ["layers/embedding", "item_tower"])
def test_keras_divides_by_its_scales(tmp_path, group):
    scales = np.float32([254, 127, 1e9])
    assert_allclose(only_table(keras_weights(tmp_path, group, CODES, scales))[1], CODES / scales[:, None])


def test_pairs_of_int4_codes_do_not_pass_for_int8(tmp_path):
    low, high = np.random.default_rng(0).integers(-7, 8, (2, 40, 2000), np.int8)
    assert_refused(keras_weights(tmp_path, "layers/embedding", high << 4 | low & 15, floats(40)), "before quantize")
