"""The stock Triton client, unchanged."""

import numpy as np
import pytest

from tests.server.sample import TYPED, USER_KEYS, USERS, WORD_KEYS, WORDS, write_sample
from tests.support.server import Server

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def triton():
    import tritonclient.http

    return tritonclient.http


@pytest.fixture(scope="module")
def client(triton, tmp_path_factory):
    store = tmp_path_factory.mktemp("triton") / "store"
    write_sample(store)
    with Server(store) as server, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def keys(triton, name, datatype, values, binary=True):
    return triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values, binary_data=binary)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ranker") and client.is_model_ready("ranker", "canary")
    assert not client.is_model_ready("other") and not client.is_model_ready("ranker", "9")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("ranker")
    assert metadata["versions"] == [entry["version"] for entry in client.get_model_repository_index()] == ["1", "2"]
    assert {"name": "words", "datatype": "BYTES", "shape": [-1]} in metadata["inputs"]
    assert {"name": "user", "datatype": "FP32", "shape": [-1, 4]} in metadata["outputs"]
    assert {"name": "user.found", "data_type": "TYPE_BOOL", "dims": [-1]} in client.get_model_config("ranker")["output"]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_lookups(triton, client, binary_in, binary_out, compression):
    result = client.infer(
        "ranker",
        [keys(triton, "user", "INT64", np.array([*USER_KEYS, 8]), binary_in)],
        model_version="canary",
        outputs=[triton.InferRequestedOutput(name, binary_out) for name in ("user.found", "user")],
        request_id="abc",
        priority=1,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("user")[:-1], USERS * 2, strict=True)
    assert result.as_numpy("user.found").tolist() == [True] * 6 + [False]
    assert (result.get_response()["model_version"], result.get_response()["id"]) == ("2", "abc")


def test_every_kind_of_key_and_value(triton, client):
    names = [name for name in TYPED if name != "complex64"]
    inputs = [
        keys(triton, "words", "BYTES", np.array(WORD_KEYS, object)),
        keys(triton, "wide/ids", "UINT64", np.array([2**64 - 1], np.uint64)),
        keys(triton, "user", "INT32", np.array([[7], [8]], np.int32)),
        keys(triton, "tags", "INT64", np.zeros(0, np.int64)),
        *(keys(triton, name, "INT64", np.arange(2)) for name in names),
    ]
    result = client.infer("ranker", inputs, parameters={"missing": "zeros"})
    np.testing.assert_array_equal(result.as_numpy("words"), WORDS)
    np.testing.assert_array_equal(result.as_numpy("wide/ids"), USERS[:1])
    assert (result.as_numpy("user").shape, result.as_numpy("tags").shape) == ((2, 1, 4), (0, 2))
    for name in names:
        assert result.as_numpy(name).tolist() == TYPED[name].tolist()


def test_errors_arrive_with_their_message(triton, client):
    with pytest.raises(triton.InferenceServerException, match="has no table 'other'"):
        client.infer("ranker", [keys(triton, "other", "INT64", np.arange(2))])
    with pytest.raises(triton.InferenceServerException, match="lacks the key 1"):
        client.infer("ranker", [keys(triton, "user", "INT64", np.arange(2))], parameters={"missing": "error"})
