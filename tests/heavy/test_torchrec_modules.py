"""What the readers make of TorchRec's files, against what its own modules answer."""

import numpy as np
import pytest

from kvexport.format.fallbacks import ShardRows
from tests.checkpoints.by_id import look_up, values_of
from tests.checkpoints.loading import opened

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
EDGES = [0, 1, 999, 1000, 1001, 1002, 2**62 - 1, 2**62, 2**63 - 2, -(2**63), -(2**63) + 1, -3, -2]
IDS = [*EDGES, *np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 300).tolist()]


@pytest.fixture
def torch():
    import torch
    import torchrec  # noqa: F401  It registers FBGEMM's operators.

    torch.manual_seed(0)
    return torch


def features(torch, ids):
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(["f"], torch.tensor(ids), lengths=torch.ones(len(ids), dtype=torch.long))


def collection(rows, dim, pooled, **settings):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

    kind, config = (EmbeddingBagCollection, EmbeddingBagConfig) if pooled else (EmbeddingCollection, EmbeddingConfig)
    tables = [config(name="t", num_embeddings=rows, embedding_dim=dim, feature_names=["f"], **settings)]
    return kind(tables=tables), tables


def managed(module, pooled=True):
    from torchrec.modules import mc_embedding_modules as wrappers
    from torchrec.modules.mc_modules import ManagedCollisionCollection

    kind = wrappers.ManagedCollisionEmbeddingBagCollection if pooled else wrappers.ManagedCollisionEmbeddingCollection
    embeddings, tables = collection(module.output_size(), 8, pooled)
    return kind(embeddings, ManagedCollisionCollection({"t": module}, tables))


def answers(torch, model, ids):
    output = model.eval()(features(torch, ids))
    output = output[0] if isinstance(output, tuple) else output
    return (output["f"] if isinstance(output, dict) else output).values().detach().numpy()


def reopened(torch, model, directory, **options):
    # torch.save refuses float16 views of a storage of bytes, which split scales and biases are.
    state = {name: value.clone() if "weight_q" in name else value for name, value in model.state_dict().items()}
    torch.save(state, directory / "model.pt")
    checkpoint = opened(directory / "model.pt", **options)
    assert checkpoint.findings == []
    return checkpoint


@pytest.mark.parametrize("pooled", [True, False])
def test_mch(torch, tmp_path, pooled):
    from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

    model = managed(MCHManagedCollisionModule(64, torch.device("cpu"), LFU_EvictionPolicy(), 1), pooled)
    for start in range(0, 120, 40):
        model(features(torch, IDS[start : start + 40]))
    found, vectors = look_up(reopened(torch, model, tmp_path), "t", IDS)
    assert sum(found) == 63
    assert np.array_equal(vectors, answers(torch, model, IDS))


@pytest.mark.parametrize("shards", [2, 3, 7])
@pytest.mark.parametrize("size", [2**63 - 1, 1000, 0])
def test_mch_shards_are_those_of_the_real_routing(torch, shards, size):
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.ones(len(IDS), dtype=torch.long),
        torch.tensor(IDS),
        bucketize_pos=False,
        sequence=True,
        block_sizes=torch.tensor([-(-size // shards)]),
        my_size=shards,
        total_num_blocks=torch.tensor([shards]),
        keep_orig_idx=True,
    )
    rows = ShardRows(tuple(range(shards)), size).rows(np.array(IDS))
    assert rows.tolist() == lengths.view(shards, -1).argmax(0).tolist()


@pytest.mark.parametrize(("buckets", "size"), [(1, 0), (3, 0), (4, 0), (3, 2**40)])
def test_mpzch(torch, tmp_path, buckets, size):
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

    module = HashZchManagedCollisionModule(120, torch.device("cpu"), buckets, input_hash_size=size).eval()
    ids = [key % size for key in IDS[10:]] if size else IDS
    slots, width = module._hash_zch_identities.data[:, 0], 120 // buckets
    # The CPU operator cannot insert, so ids are placed by probing from the slot that it gives.
    for key, home in zip(ids[:40], module(features(torch, ids[:40]).to_dict())["f"].values().tolist(), strict=True):
        probes = (home - home % width + (home + step) % width for step in range(width))
        slots[next(slot for slot in probes if slots[slot] == -1)] = key
    model = managed(module)
    found, vectors = look_up(reopened(torch, model, tmp_path, input_hash_size=size), "t", ids)
    assert sum(found) == 40
    assert np.array_equal(vectors, answers(torch, model, ids))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("kind", "dim"),
    [("int8", 8), ("int8", 12), ("int8", 64), ("int4", 24), ("int4", 64), ("int2", 48), ("int2", 64), ("float16", 12)],
)
def test_quantised(torch, tmp_path, pooled, split, kind, dim):
    from torchrec import DataType
    from torchrec.quant import embedding_modules as quant

    floats, tables = collection(300, dim, pooled)
    tables[0].data_type = DataType[kind.replace("float", "fp").upper()]
    weights = {}
    quant.quantize_state_dict(floats, weights, {"t": tables[0].data_type})
    settings = {"is_weighted": False} if pooled else {}
    model = (quant.EmbeddingBagCollection if pooled else quant.EmbeddingCollection)(
        tables,
        device=torch.device("cpu"),
        table_name_to_quantized_weights=weights,
        quant_state_dict_split_scale_bias=split,
        **settings,
    )
    options = {} if split and kind != "float16" else {"quantised": f"t={kind}:{dim}"}
    [table] = reopened(torch, model, tmp_path, **options).entries
    assert table.short_name == "t"
    assert np.array_equal(values_of(table), answers(torch, model, list(range(300))))


@pytest.mark.parametrize(("bits", "half"), [(8, False), (8, True), (4, True), (2, True)])
def test_fused_rows(torch, tmp_path, bits, half):
    ops, floats = torch.ops.fbgemm, torch.randn(50, 24)
    if half:
        rows = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(floats, bits)
        values = ops.FusedNBitRowwiseQuantizedSBHalfToFloat(rows, bits)
    else:
        rows = ops.FloatToFused8BitRowwiseQuantized(floats)
        values = ops.Fused8BitRowwiseQuantizedToFloat(rows)
    torch.save({"w": rows}, tmp_path / "model.pt")
    assert "--quantised" in opened(tmp_path / "model.pt").findings[0].text
    [table] = opened(tmp_path / "model.pt", quantised=f"w=int{bits}:24").entries
    np.testing.assert_allclose(values_of(table), values.numpy(), rtol=0, atol=0 if half else 5e-7)
