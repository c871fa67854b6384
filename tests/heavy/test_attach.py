"""`attach`, with the trained model as the oracle."""

import copy
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import kvexport
from tests.support.redis import wait_until
from tests.support.server import Server

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
NEVER = 3600


@pytest.fixture(autouse=True)
def frameworks():
    """They are imported only now, since the quick tests collect this file without them."""
    global torch, nn, models, attach
    import torch
    from torch import nn

    from kvexport.torch import attach
    from tests.support import models

    torch.manual_seed(0)


@pytest.fixture
def export(lmdb, tmp_path):
    return partial(models.export, lmdb, directory=tmp_path)


@pytest.fixture
def both(lmdb, export):
    """Gives what a function makes, attached and with its own weights."""

    def make_both(make, **options):
        export(model := make())
        return attach(models.on_meta(make), lmdb, "m", **options), model

    return make_both


@pytest.fixture
def lookups(monkeypatch):
    """The number of entries in each lookup."""
    counts, real = [], kvexport.Snapshot.lookup_many
    monkeypatch.setattr(
        kvexport.Snapshot, "lookup_many", lambda self, asked: counts.append(len(asked)) or real(self, asked)
    )
    return counts


def trained_ranker():
    model = models.Ranker()
    model(*models.ranker_batch())  # It moves BatchNorm's statistics.
    return model


def test_a_ranker_scores_alike_from_each_store(store, tmp_path):
    models.export(store, model := trained_ranker(), tmp_path)
    empty = models.on_meta(models.Ranker)
    with attach(empty, store, "m") as served:
        models.assert_scores_equal(served, model, *models.EVERY_ROW)
        assert served.version == 1
        assert served.pinned().model.user.weight.shape == (50, 4)
    assert empty.training and all(weight.is_meta for weight in empty.parameters())


def test_through_a_client_all_weights_take_one_request(lmdb, export):
    export(model := trained_ranker())
    with Server(lmdb.location) as server, kvexport.Client(server.url) as client:
        asked, send = [], client._send
        client._send = lambda request, *more: asked.append(request.url.path) or send(request, *more)
        both = lambda users, seen: {"user": users, "history": seen}  # noqa: E731
        served = attach(models.on_meta(models.Ranker), client, "m", prefetch=both, interval=NEVER)
        models.assert_scores_equal(served, model, *models.EVERY_ROW)
        assert asked == ["/v1/models/m/versions/live", "/v1/models/m/tensors", "/v1/models/m/lookup"]
        export(model := trained_ranker())
        assert served.refresh() == 2
        models.assert_scores_equal(served, model, *models.EVERY_ROW)


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"max_norm": 0.5, "norm_type": 1}])
def test_embedding(both, options):
    served, model = both(lambda: nn.Embedding(9, 4, **options))
    for shape in ((), (0,), (30,), (2, 5, 3), (2, 0)):
        models.assert_scores_equal(served, model, torch.randint(9, shape))
    models.assert_scores_equal(served, model, torch.arange(9, dtype=torch.int32))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"include_last_offset": True}, {"max_norm": 0.5}])
def test_embedding_bag(both, mode, options):
    served, model = both(lambda: nn.EmbeddingBag(9, 4, mode=mode, **options))
    ids, offsets = torch.tensor([3, 1, 3, 3, 8, 1, 0]), torch.tensor([0, 2, 2, 4, 7])
    batches = [(ids, offsets), (ids.int(), offsets.int()), (ids[:0], offsets[:2] * 0), (ids[:6].view(2, 3),)]
    batches += [(ids[None, 4:],)] + [(ids, offsets, torch.rand(7))] * (mode == "sum")
    for batch in batches:
        models.assert_scores_equal(served, model, *batch)


@pytest.mark.parametrize("row", [-1, 9])
def test_a_row_out_of_range_is_an_error_unless_zeros_are_asked_for(both, row):
    with pytest.raises(kvexport.NotFoundError, match=f"'weight' lacks the key {row}"):
        both(lambda: nn.Embedding(9, 4))[0](torch.tensor([1, row]))
    assert not both(lambda: nn.Embedding(9, 4), missing="zeros")[0](torch.tensor([row])).any()


def test_subclasses_hooks_and_recurrent_layers_run_their_own_code(both):
    class Scaled(nn.Embedding):
        def __init__(self):
            super().__init__(9, 4)
            self.scale, self.lstm = nn.Parameter(torch.rand(4)), nn.LSTM(4, 4)
            self.register_forward_hook(lambda layer, _, output: output + layer.scale)

        def forward(self, ids):
            ids = ids.to(self.weight.device) % len(self.weight)
            rows = super().forward(ids).mul_(self.scale).to(self.weight.dtype)
            return self.lstm(rows + self.weight[ids] + nn.functional.embedding(ids, self.weight))[0]

    models.assert_scores_equal(*both(Scaled, prefetch=lambda ids: {"": ids % 9}), torch.arange(20))


def test_tied_weights(lmdb, export):
    def make():
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
        model[1].weight = model[0].weight
        return model

    model = make()
    export({"1.weight": model[0].weight})  # As in safetensors, which keeps one of the names.
    models.assert_scores_equal(attach(models.on_meta(make), lmdb, "m"), model, torch.arange(9))


def test_a_table_that_is_used_whole_must_be_loaded(both):
    class Retriever(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item = nn.Embedding(9, 4), nn.Embedding(5, 4)

        def forward(self, users):
            return self.user(users) @ self.item.weight.T

    with pytest.raises(TypeError, match=r"load=\['item.weight'\]"):
        both(Retriever)[0](torch.arange(9))
    models.assert_scores_equal(*both(Retriever, load=["item"]), torch.arange(9))
    with pytest.raises(ValueError, match="'items', which matches no"):
        both(Retriever, load=["items"])


def test_a_closure_over_the_model_is_refused(both):
    def make():
        model = models.Ranker()
        model.finish = lambda rows: model.head(rows)
        return model

    with pytest.raises(ValueError, match="'finish' is a closure over the model"):
        both(make)


def test_tensors_that_are_not_saved_need_values(both):
    class Shifted(nn.Embedding):
        def __init__(self, device=None):
            super().__init__(9, 4)
            self.register_buffer("shift", torch.tensor(2, device=device), persistent=False)
            self.scales = {"all": torch.arange(4, device=device)}

        def forward(self, ids):
            return super().forward(ids + self.shift) * self.scales["all"]

    with pytest.raises(ValueError, match="'scales', 'shift', which the meta device left"):
        both(Shifted)
    models.assert_scores_equal(*both(partial(Shifted, "cpu")), torch.arange(7))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "model.", "state_dict.net._orig_mod."])
def test_names_are_found_under_wrappers_and_keys(lmdb, export, prefix):
    model = trained_ranker()
    export({prefix + name: value for name, value in model.state_dict().items()} | {"epoch": torch.tensor(1)})
    models.assert_scores_equal(attach(models.on_meta(models.Ranker), lmdb, "m"), model, *models.EVERY_ROW)


def test_a_compiled_model(lmdb, export):
    export(model := trained_ranker())
    compiled = torch.compile(models.on_meta(models.Ranker), backend="eager")
    models.assert_scores_equal(attach(compiled, lmdb, "m"), model, *models.EVERY_ROW)
    partly = models.on_meta(models.Ranker)
    partly.user, partly.head = (torch.compile(part, backend="eager") for part in (partly.user, partly.head))
    models.assert_scores_equal(attach(partly, lmdb, "m"), model, *models.EVERY_ROW)


def test_two_sets_of_weights_need_a_choice(lmdb, export):
    export({"model": trained_ranker().state_dict(), "ema": (ema := trained_ranker()).state_dict()})
    with pytest.raises(ValueError, match=r"'ema\.', 'model\.'; choose with prefix="):
        attach(models.on_meta(models.Ranker), lmdb, "m")
    models.assert_scores_equal(attach(models.on_meta(models.Ranker), lmdb, "m", prefix="ema"), ema, *models.EVERY_ROW)


def test_missing_and_misshapen_weights_are_named(lmdb, export):
    state = trained_ranker().state_dict()
    for name, values, error in [
        ("head.1.running_var", None, "lacks 'head.1.running_var'"),
        ("user.weight", None, "lacks 'user.weight'"),
        ("user.weight", torch.ones(51, 4), r"'user.weight' has the shape \[51, 4\], not \[50, 4\]"),
        ("head.3.bias", torch.ones(()), r"'head.3.bias' has the shape \[\], not \[1\]"),
        ("user.weight", torch.ones(50, 4, dtype=torch.int8), "'user.weight' is int8"),
    ]:
        lmdb.promote("m", export({n: v for n, v in (state | {name: values}).items() if v is not None}).version)
        with pytest.raises((kvexport.NotFoundError, ValueError), match=error):
            attach(models.on_meta(models.Ranker), lmdb, "m")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_narrow_stores_give_the_models_dtype(lmdb, export, dtype):
    model = nn.Embedding(300, 16)
    export(model, dtype=dtype, table=["weight"])
    rows = attach(models.on_meta(nn.Embedding, 300, 16), lmdb, "m")(torch.arange(300))
    torch.testing.assert_close(rows, model.weight, rtol=0, atol=0.03)
    assert not torch.equal(rows, model.weight)


def test_a_bfloat16_model(both):
    models.assert_scores_equal(*both(lambda: models.Ranker().bfloat16()), *models.EVERY_ROW)


@pytest.mark.parametrize("ids", [[2**62 + n for n in range(9)], list("abcdefghi")])
def test_a_layer_takes_the_ids_of_its_key_map(lmdb, export, ids):
    rows = {key: row for row, key in enumerate(ids[:8], 1)}
    export(model := nn.Embedding(9, 4), keys={"weight": rows}, unknown_row={"weight": 0})
    served = attach(models.on_meta(nn.Embedding, 9, 4), lmdb, "m", interval=NEVER)
    asked = np.array(ids) if "a" in ids else torch.tensor(ids)
    assert torch.equal(served(asked), model.weight.roll(-1, 0))
    lmdb.promote("m", export(model).version)
    with pytest.raises(ValueError, match="takes row numbers in version 2"):
        served.refresh()


def test_prefetching_is_one_lookup_and_a_wrong_guess_only_costs_another(both, lookups):
    served, model = both(models.Ranker, prefetch=lambda users, seen: {"user": users, "history": seen})
    models.assert_scores_equal(served, model, *models.EVERY_ROW)
    served, model = both(models.Ranker, prefetch=lambda users, seen: {"user": users.flip(0), "history": seen})
    models.assert_scores_equal(served, model, *models.EVERY_ROW)
    assert lookups == [2, 2, 1]
    with pytest.raises(ValueError, match="'users', which is not one of"):
        both(models.Ranker, prefetch=lambda users, seen: {"users": users})[0](*models.EVERY_ROW)


@pytest.mark.parametrize("options", [{}, {"weighted": True}, {"pooled": False}])
def test_a_collection_makes_one_lookup(both, lookups, options):
    batch = models.jagged(torch.arange(24), "weighted" in options)
    models.assert_scores_equal(*both(partial(models.Collected, **options)), batch)
    assert lookups == [4]


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("hashing", [None, lambda ids, size: ids * 3 % size])
def test_zero_collision_tables_take_raw_ids(lmdb, export, lookups, pooled, hashing):
    make = partial(models.Collected, pooled, mapper=partial(models.mch, input_hash_func=hashing))
    model, ids = make(), torch.randint(2**60, (30,))
    for _ in range(3):
        model(models.jagged(ids))
    export({"model": model.state_dict()})
    served = attach(models.on_meta(make), lmdb, "m")
    for _ in range(5):
        models.assert_scores_equal(served, model, models.jagged(ids))
    assert lookups == [3] * 5


def test_multi_probe_zero_collision_tables(lmdb, export):
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

    def mapper(device):
        with torch.device("cpu"):
            return HashZchManagedCollisionModule(24, device, 1, input_hash_size=0)

    model, ids = models.Collected(mapper=mapper).eval(), torch.randint(2**60, (30,))
    for module in model.modules():
        if isinstance(module, HashZchManagedCollisionModule):  # The CPU operator cannot insert.
            homes = module(models.jagged(ids[:1]).to_dict())["f"].values()
            module._hash_zch_identities.data[homes] = ids[0]
    export(model)
    served = attach(models.on_meta(models.Collected, mapper=mapper), lmdb, "m")
    models.assert_scores_equal(served, model, models.jagged(ids))


def test_a_label_is_followed_and_only_changed_weights_are_read(lmdb, both, monkeypatch):
    served, model = both(models.Ranker, interval=0.01)
    fixed, before = attach(models.on_meta(models.Ranker), lmdb, "m", 1), copy.deepcopy(model)
    read, real = [], kvexport.Snapshot.tensor
    with torch.no_grad(), lmdb.writer("m", base="live") as writer:
        writer.add("head.3.bias", model.head[3].bias.add_(1))
        writer.add("user.weight", model.user.weight.add_(1))
        monkeypatch.setattr(kvexport.Snapshot, "tensor", lambda self, name: read.append(name) or real(self, name))
    wait_until(lambda: served.version == 2, "the new version")
    assert read == ["head.3.bias"]
    models.assert_scores_equal(served, model, *models.EVERY_ROW)
    models.assert_scores_equal(fixed, before, *models.EVERY_ROW)
    lmdb.rollback("m")
    wait_until(lambda: served.version == 1, "the rollback")
    models.assert_scores_equal(served, before, *models.EVERY_ROW)


def test_a_misshapen_version_is_passed_over(lmdb, both, export, caplog):
    served, model = both(models.Ranker, interval=0.01)
    lmdb.promote("m", export(models.Ranker(width=5)).version)
    wait_until(lambda: served.error, "the refusal")
    assert "'head.0.weight' has the shape [5, 8]" in caplog.text
    models.assert_scores_equal(served, model, *models.EVERY_ROW)
    lmdb.promote("m", export(models.Ranker()).version)
    wait_until(lambda: served.version == 3 and not served.error, "the next version")


def test_a_pass_outlives_the_pruning_of_its_version(redis_url, tmp_path):
    with kvexport.open_store(redis_url) as store:
        models.export(store, trained_ranker(), tmp_path)
        served = attach(models.on_meta(models.Ranker), store, "m", interval=NEVER)
        models.export(store, model := trained_ranker(), tmp_path)
        store.prune("m", keep=1)
        models.assert_scores_equal(served, model, *models.EVERY_ROW)
        store.delete("m")
        with pytest.raises(kvexport.StoreError):
            served(*models.EVERY_ROW)


def test_threads_never_mix_versions(lmdb):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Embedding(9, 1), nn.Embedding(9, 1), nn.Parameter(torch.ones(1, 1))

        def forward(self, ids):
            return torch.cat([self.a(ids), self.c, self.b(ids)])

    def write(number):
        with lmdb.writer("m") as writer:
            for name, rows in (("a.weight", 9), ("b.weight", 9), ("c", 1)):
                writer.add(name, np.full((rows, 1), number, np.float32))

    def score():
        while not done.wait(0.001):
            seen.add(tuple(served(torch.arange(9)).unique().tolist()))

    write(1)
    seen, done = set(), threading.Event()
    served = attach(models.on_meta(Probe), lmdb, "m", interval=0.01, prefetch=lambda ids: {"a": ids})
    with ThreadPoolExecutor(4) as pool:
        scoring = [pool.submit(score) for _ in range(4)]
        try:
            for number in range(2, 7):
                write(number)
                wait_until(lambda: (number,) in seen, "scores of the new version")  # noqa: B023
        finally:
            done.set()
    assert [one.exception() for one in scoring] == [None] * 4
    assert {len(values) for values in seen} == {1}


def test_following_ends_with_the_served_model(both):
    before = set(threading.enumerate())
    served, _ = both(models.Ranker)
    (thread,) = (one for one in set(threading.enumerate()) - before if one.name == "kvexport-follower")
    del served
    gc.collect()
    wait_until(lambda: not thread.is_alive(), "the thread to end")


def test_importing_kvexport_loads_no_framework():
    code = "import sys, kvexport; kvexport.open_store, kvexport.Client; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
