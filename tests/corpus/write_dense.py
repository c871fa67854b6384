"""Writes the Keras and PyTorch cases that are named below, with answers from the live models.

python write_dense.py keras2     with tensorflow-cpu 2.13
python write_dense.py keras3     with Keras 3 and KERAS_BACKEND=torch
python write_dense.py torch      with PyTorch
"""

import argparse
import collections
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent


def digest(data):
    return hashlib.sha256(data).hexdigest()


def start(case):
    shutil.rmtree(HERE / case, ignore_errors=True)
    (HERE / case / "model").mkdir(parents=True)
    os.chdir(HERE / case)


def answer(written_by, note, arrays, tables, state=()):
    """`arrays` holds each tensor by name; `tables` names the embeddings, and `state` the optimizer's."""
    expected = {"source": "model", "written_by": written_by, "tensors": [], "tables": []}
    about = {"note": note, "tables": {}}
    for name, array in arrays.items():
        common = {"name": name, "dtype": array.dtype.name, "optimizer_state": name in state}
        values = {"sha256": digest(array.tobytes())}
        expected["tensors"].append({**common, "shape": list(array.shape), **values})
        if name in tables:
            rows, dim = array.shape
            sample = {"keys": [0, rows - 1], "vectors": array[[0, -1]].astype(np.float64).tolist()}
            shape = {"key_type": "int64", "dim": dim, "rows": rows}
            expected["tables"].append({**common, **shape, "sample": sample, "absent_keys": [-1, rows]})
            keys = digest(b"\n".join(b"%d" % row for row in range(rows)))
            about["tables"][name] = {"sha256_keys_sorted": keys, "sha256_rows_sorted_by_key": values["sha256"]}
    for file, content in (("expected.json", expected), ("about.json", about)):
        Path(file).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def trained_keras_model(keras):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Embedding(30, 4, name="user"), keras.layers.Flatten(), keras.layers.Dense(1, name="score")]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
    model.compile("adam", "mse")
    model.fit(np.arange(30)[:, None], np.ones(30), batch_size=10, verbose=0)
    return model


def write_keras2():
    from tensorflow import __version__, keras

    model, written_by = trained_keras_model(keras), f"tensorflow {__version__}"
    start("keras2_h5")
    model.save("model/model.h5")
    arrays = {f"model_weights/{w.name.split('/')[0]}/{w.name}": w.numpy() for w in model.weights}
    state = {f"optimizer_weights/{v.name}": v.numpy() for v in model.optimizer.variables}
    answer(written_by, "A whole model, with Adam.", arrays | state, ["model_weights/user/user/embeddings:0"], state)

    start("keras2_archive")
    model.save("model/model.keras")
    names = [f"_layer_checkpoint_dependencies/{name}" for name in ("embedding/vars/0", "dense/vars/0", "dense/vars/1")]
    answer(written_by, "The first .keras layout.", dict(zip(names, model.get_weights(), strict=True)), names[:1])


def write_keras3():
    import keras

    keras.config.set_dtype_policy("bfloat16")
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Embedding(60, 8, name="user"), keras.layers.Dense(50, use_bias=False)]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
    start("keras3_sharded_bfloat16")
    model.save_weights("model/model.weights.json", max_shard_size=1000 / 2**30)
    arrays = dict(zip(["layers/embedding/vars/0", "layers/dense/vars/0"], model.get_weights(), strict=True))
    answer(f"keras {keras.__version__}", "Sharded weights, in bfloat16.", arrays, ["layers/embedding/vars/0"])


class Hyperparameters(dict):
    """A class that readers cannot import."""


def write_torch():
    import torch

    torch.manual_seed(1)
    layers = {"item_emb": torch.nn.Embedding(30, 4), "head": torch.nn.Linear(4, 30)}
    model = torch.nn.Sequential(collections.OrderedDict(layers))
    model.head.weight = model.item_emb.weight
    optimizer = torch.optim.Adagrad(model.parameters())
    model(torch.arange(5)).sum().backward()
    optimizer.step()
    weights, written_by = model.state_dict(), f"torch {torch.__version__}"
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}

    start("torch_shards")
    homes = {name: f"pytorch_model-0000{1 + name.startswith('head')}-of-00002.bin" for name in weights}
    for shard in set(homes.values()):
        torch.save({name: weights[name] for name in weights if homes[name] == shard}, f"model/{shard}")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    torch.save(argparse.Namespace(lr=0.1), "model/training_args.bin")
    answer(
        written_by, "Shards and an index, laid out by this script as Hugging Face does.", arrays, ["item_emb.weight"]
    )

    start("torch_unknown_classes")
    settings = Hyperparameters(lr=np.float32(0.1), root=Path("data"), tags={"a"})
    settings["self"] = settings
    counts = np.arange(6).reshape(2, 3).T
    state = {"global_step": 12, "state_dict": weights, "optimizer_states": [optimizer.state_dict()]}
    torch.save({**state, "hyper_parameters": settings, "counts": counts}, "model/last.ckpt")
    sums = {"optimizer_states.0.state.0.sum": optimizer.state[model.item_emb.weight]["sum"].numpy()}
    nested = {f"state_dict.{name}": array for name, array in arrays.items()} | sums | {"counts": counts}
    note = "Lightning's keys, with an unknown class, a cycle and a NumPy array."
    answer(written_by, note, nested, ["state_dict.item_emb.weight"], sums)

    start("torch_whole_module")
    torch.save(model, "model/model.pt", pickle_protocol=4)
    answer(written_by, "A pickled module, at protocol 4.", arrays, ["item_emb.weight"])


if __name__ == "__main__":
    {"keras2": write_keras2, "keras3": write_keras3, "torch": write_torch}[sys.argv[1]]()
