"""`Publisher`: after a flush, an attached model scores as the one in training."""

import copy
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import kvexport

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
NEVER = 3600
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The ranks meet through a file, since PyTorch's TCP rendezvous listens on every interface.
RANK = """
import sys, torch, kvexport.torch
rank, url, directory = int(sys.argv[1]), *sys.argv[2:]
torch.distributed.init_process_group("gloo", f"file://{directory}/meet", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10_000, 1))
if rank == 0:
    torch.save(model.state_dict(), f"{directory}/model.pt")
    kvexport.export(f"{directory}/model.pt", store=url, model="m", run="r", step=0)
    stream = kvexport.open_store(url).stream("m", run="r")
    publisher = kvexport.torch.Publisher(model, stream)
model(torch.tensor([9001 + rank])).sum().backward()
torch.optim.SGD(model.parameters(), 1).step()
if rank == 0:
    publisher.step(1)
    stream.close()
torch.distributed.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def frameworks():
    """They are imported only now, since the quick tests collect this file without them."""
    global torch, nn, models, attach, Publisher
    import torch
    from torch import nn

    from kvexport.torch import Publisher, attach
    from tests.support import models

    torch.manual_seed(0)


class Training:
    def __init__(self, make, store, directory, stack, exported=None, **options):
        self.model, self.steps = make(), 0
        models.export(store, {"model": self.model.state_dict()}, directory, run="r", step=0, **exported or {})
        self.stream = stack.enter_context(store.stream("m", run="r", interval=NEVER))
        self.store = store
        self.publisher = Publisher(self.model, self.stream, **options)
        self.served = stack.enter_context(attach(models.on_meta(make), store, "m", interval=NEVER))

    def backward(self, batch=None):
        self.model(*batch or models.ranker_batch()).float().square().mean().backward()

    def step(self, optimizer, batch=None):
        self.backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        self.publish()

    def publish(self):
        self.steps += 1
        self.publisher.step(self.steps)

    def catch_up(self):
        assert self.stream.flush() == self.served.refresh()

    def check(self, *batch):
        self.catch_up()
        models.assert_scores_equal(self.served, self.model, *batch or models.EVERY_ROW)


@pytest.fixture
def training(lmdb, tmp_path):
    with ExitStack() as stack:
        yield partial(Training, store=lmdb, directory=tmp_path, stack=stack)


@pytest.fixture
def large(monkeypatch):
    """Small tables are looked at whole at each step. With this, the tests' tables are treated as large ones are."""
    monkeypatch.setattr("kvexport.torch.changes.SWEPT_ROWS", 4)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "Adagrad"])
def test_only_touched_rows_are_sent_and_scores_follow(training, large, monkeypatch, sparse, kind):
    run = training(partial(models.Ranker, sparse))
    optimizer, sent, add_rows = getattr(torch.optim, kind)(run.model.parameters(), 0.1), {}, run.stream.add_rows
    monkeypatch.setattr(
        run.stream, "add_rows", lambda name, *rows, **at: (sent.update({name: rows[0]}), add_rows(name, *rows, **at))
    )
    for _ in range(2):
        run.step(optimizer)
        run.step(optimizer, batch := models.ranker_batch())
        assert sent["model.user.weight"].tolist() == batch[0].unique().tolist()
        run.check()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("publish_between", [False, True])
def test_accumulated_gradients(training, large, sparse, publish_between):
    run = training(partial(models.Ranker, sparse))
    for _ in range(3):
        run.backward()
        if publish_between:
            run.publish()
    run.step(torch.optim.SGD(run.model.parameters(), 0.1))
    run.check()


def test_updates_without_an_optimizer(training, large):
    run = training(models.Ranker)
    run.backward()
    for weight in run.model.parameters():
        weight.data -= weight.grad
    run.model.zero_grad()
    run.publish()
    run.check()


@pytest.mark.parametrize(
    ("kind", "options"), [("Adam", {}), ("AdamW", {}), ("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.01})]
)
def test_an_optimizer_that_moves_untouched_rows_is_kept_up_with(training, large, kind, options):
    run = training(models.Ranker)
    optimizer = getattr(torch.optim, kind)(run.model.parameters(), 0.1, **options)
    for _ in range(4):
        run.step(optimizer)
        run.check()


def test_adamw_on_a_large_table_needs_resyncs(training, large, monkeypatch):
    monkeypatch.setattr("kvexport.torch.changes.MAX_WHOLE_TABLE_BYTES", 1000)
    run = training(models.Ranker)
    run.step(optimizer := torch.optim.AdamW(run.model.parameters()))
    with pytest.raises(ValueError, match=r"'history.weight' that had no .* resync_every=N"):
        run.step(optimizer)
    with pytest.raises(ValueError, match="closed or has failed"):
        run.publish()
    run.publisher = Publisher(run.model, run.stream, resync=True, resync_every=3)
    for _ in range(3):
        run.step(optimizer)
    run.check()
    run.step(optimizer)
    run.catch_up()
    assert not run.served.pinned().model.user(torch.arange(50)).equal(run.model.user.weight)
    run.publisher.close()
    run.check()


def test_an_edit_by_hand_is_found_in_turn(training, large, monkeypatch):
    monkeypatch.setattr("kvexport.torch.changes.MAX_WHOLE_TABLE_BYTES", 10)
    run = training(models.Ranker)
    run.model.user.weight.data[[9, 40]] = 1
    for _ in range(5):
        run.publish()
    run.check()


def test_a_step_that_the_store_failed_goes_with_the_next(training, monkeypatch):
    def add(*args, **kwargs):
        if run.steps == 1:
            raise kvexport.StoreError("the store is down")
        real(*args, **kwargs)

    run = training(models.Ranker)
    optimizer, real = torch.optim.SGD(run.model.parameters(), 0.1), run.stream.add
    monkeypatch.setattr(run.stream, "add", add)
    with pytest.raises(kvexport.StoreError):
        run.step(optimizer)
    run.step(optimizer)
    run.check()


def test_dense_weights_have_their_own_clock(training):
    run = training(models.Ranker, dense_every=3)
    optimizer, current = torch.optim.SGD(run.model.parameters(), 0.1), []
    for _ in range(4):
        run.step(optimizer)
        run.catch_up()
        served = run.served.pinned().model
        assert served.user(torch.arange(50)).equal(run.model.user.weight)
        current.append(served.head[3].bias.equal(run.model.head[3].bias))
    assert current == [False, False, True, False]
    run.publisher.close()
    run.check()


def test_tied_frozen_and_renormed_tables(training, large):
    def make():
        model = models.Ranker()
        model.user.max_norm, model.history.weight.requires_grad = 0.5, False
        model.head = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 9))
        model.tied = nn.Embedding(9, 4, _weight=torch.empty(9, 4))
        model.tied.weight = model.head[1].weight
        return model

    run = training(make)
    for _ in range(2):
        with torch.no_grad():
            run.model(*models.ranker_batch())
        run.step(torch.optim.SGD(run.model.parameters(), 0.1))
    run.check()


def test_a_bfloat16_model(training):
    run = training(lambda: models.Ranker().bfloat16())
    run.step(torch.optim.SGD(run.model.parameters(), 0.1))
    run.check()


def test_rows_reach_a_key_map_and_its_unknown_row(training):
    exported = {"keys": {"*": {2: 1, 1: 2}}, "unknown_row": {"*": 0}}
    run = training(partial(nn.Embedding, 3, 4), exported=exported)
    run.step(torch.optim.SGD(run.model.parameters(), 0.1), [torch.tensor([0, 1])])
    run.catch_up()
    assert run.served(torch.tensor([99, 2, 1])).equal(run.model.weight)


@pytest.mark.parametrize("pooled", [True, False])
def test_zero_collision_tables_admit_and_evict(training, large, lmdb, pooled):
    run = training(partial(models.Collected, pooled, mapper=models.mch))
    optimizer, ids, known = torch.optim.SGD(run.model.parameters(), 0.1), torch.randint(2**60, (60,)), []
    for _ in range(4):
        for _ in range(3):
            run.step(optimizer, [models.jagged(ids)])
        for some in ids.split(10):
            run.check(models.jagged(some))
        known.append(lmdb.snapshot("m").lookup("a", ids.numpy()).found)
    assert known[-1].sum() == 23
    assert (known[0] & ~known[-1]).any()


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["user.weight", "head.1.running_var"])
def test_a_model_that_differs_is_refused_or_resynced(training, name, dtype):
    run = training(models.Ranker, exported={"dtype": dtype, "table": ["*.user.weight"]})
    run.model.state_dict()[name][-1] += 1
    with pytest.raises(ValueError, match=f"'model.{name}' is not as in version 1 .* resync=True"):
        Publisher(run.model, run.stream)
    Publisher(run.model, run.stream, resync=True)
    assert run.stream.flush() == 2
    Publisher(run.model, run.stream)


def test_a_zero_collision_table_is_resynced(training):
    run = training(partial(models.Collected, mapper=models.mch))
    optimizer, ids = torch.optim.SGD(run.model.parameters(), 0.1), torch.randint(2**60, (60,))
    for step in range(12):
        run.step(optimizer, [models.jagged(ids)])
        if step == 3:
            checkpoint = copy.deepcopy(run.model)
    run.catch_up()
    Publisher(run.model, run.stream)
    run.model = checkpoint
    Publisher(run.model, run.stream, resync=True)
    for some in ids.split(10):
        run.check(models.jagged(some))


def test_a_table_without_ids_grows(training, large):
    run = training(lambda: nn.Sequential(nn.Embedding(9, 4)))
    run.model[0] = nn.Embedding(20, 4)
    for row in (19, 18):
        run.step(torch.optim.SGD(run.model.parameters(), 0.1), [torch.tensor([row])])
    run.stream.flush()
    assert np.array_equal(run.store.snapshot("m").tensor("0.weight"), run.model[0].weight.detach())


def test_rows_that_change_places_need_the_trainers_ids(training):
    run = training(partial(nn.Embedding, 3, 4), exported={"keys": {"*": [7, 8, 9]}})
    run.model.weight.data = run.model.weight.data.roll(1, 0)
    for attempt in (run.publish, partial(Publisher, run.model, run.stream, resync=True)):
        with pytest.raises(ValueError, match="have changed places"):
            attempt()
    assert run.stream.flush() == 1


def test_bad_ids_are_refused(training):
    run = training(models.Ranker, exported={"keys": {"*.user.weight": list(range(100, 150))}})
    for ids, error in [
        ({"history": lambda rows: rows}, "was not exported with keys="),
        ({"users": lambda rows: rows}, "matches no"),
        ({"user": lambda rows: rows[:1]}, "one for each of the 50 rows"),
        ({"user": lambda rows: rows // 2}, "rows 0 and 1 of 'user.weight' both have the id 0"),
        ({"user": lambda rows: rows + 101}, "is not as in version 1"),
    ]:
        with pytest.raises(ValueError, match=error):
            Publisher(run.model, run.stream, ids=ids)


@pytest.mark.parametrize("key", [int, "user {}".format])
@pytest.mark.parametrize("seed", range(3))
def test_the_store_follows_the_trainers_ids(store, tmp_path, large, key, seed):
    """Ids are admitted, evicted, moved and erased, the table grows, and the trainer restarts and exports."""
    model, owners, erased = nn.Sequential(nn.Embedding(8, 4)), [None, *map(key, range(7))], set()
    chance, known, has_stepped = random.Random(seed), 7, True
    start = partial(Publisher, ids={"0": lambda rows: [owners[row] for row in rows]})

    def export(step):
        keys = {"keys": {"0.weight": {one: row for row, one in enumerate(owners) if one is not None}}}
        result = models.export(store, model, tmp_path, run="r", step=step, unknown_row={"0.weight": 0}, **keys)
        assert result.live == has_stepped

    export(step := 0)
    checkpoint = copy.deepcopy((model, owners, step))
    with store.stream("m", run="r", interval=NEVER) as stream:
        publisher = start(model, stream)
        for event in chance.sample(["admit", "evict", "swap", "grow", "erase", "save", "restart", "export"] * 3, 24):
            row, other = chance.sample(range(1, len(owners)), 2)
            if event in ("admit", "evict"):
                owners[row], known = key(known) if event == "admit" else None, known + 1
            elif event == "swap":
                owners[row], owners[other] = owners[other], owners[row]
                model[0].weight.data[[row, other]] = model[0].weight.data[[other, row]]
            elif event == "grow":
                model[0] = nn.Embedding.from_pretrained(torch.cat([model[0].weight, torch.rand(2, 4)]), freeze=False)
                owners, known = [*owners, key(known), None], known + 1
            elif event == "erase" and owners[row] is not None:
                store.erase("m", "0.weight", [owners[row]])
                erased.add(owners[row])
            elif event == "save":
                checkpoint = copy.deepcopy((model, owners, step))
            elif event == "export":
                export(step)
            has_stepped = event != "restart"
            if event == "restart":
                model, owners, step = copy.deepcopy(checkpoint)
                publisher = start(model, stream, resync=True)
            else:
                model.zero_grad()
                model(torch.tensor([0, row, other])).sum().backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
                publisher.step(step := step + 1)
            stream.flush()
            ids = list(map(key, range(known)))
            rows = [owners.index(one) if one in owners and one not in erased else 0 for one in ids]
            vectors, found = store.snapshot("m").lookup("0.weight", ids, missing="default")
            assert found.tolist() == list(map(bool, rows)), event
            assert np.array_equal(vectors, model[0].weight.detach()[rows]), event
        start(model, stream)


def ids_from(owners):
    return lambda rows: [owners[row] for row in rows]


def assert_served(run, name, owners):
    run.stream.flush()
    served = {
        key: row.tolist() for batch in run.store.snapshot("m").scan(name) for key, row in zip(*batch, strict=True)
    }
    rows = run.model.state_dict()[name].tolist()
    assert served == {key: row for key, row in zip(owners, rows, strict=True) if key is not None}


def test_a_resync_covers_what_the_stream_still_holds(training):
    run = training(partial(nn.Embedding, 3, 4), exported={"keys": {"*": [7, 8, 9]}})
    run.stream.add_rows("weight", [7, 99], np.ones((2, 4), np.float32), step=10)
    Publisher(run.model, run.stream, ids={"weight": ids_from([7, 8, 9])}, resync=True)
    assert_served(run, "weight", [7, 8, 9])


@pytest.mark.parametrize("resync", [False, True])
def test_tables_that_were_exported_with_the_same_ids_keep_their_own(training, resync):
    owners = {"0.weight": [7, 8, 9], "1.weight": [7, 8, 9]}
    ids = {name: ids_from(ours) for name, ours in owners.items()}
    run = training(
        lambda: nn.Sequential(nn.Embedding(3, 4), nn.Embedding(3, 4)), exported={"keys": {"*": [7, 8, 9]}}, ids=ids
    )
    with pytest.raises(ValueError, match="give ids= for each"):
        Publisher(run.model, run.stream, ids={"0": ids["0.weight"]})
    for step, (first, second) in enumerate([([7, 5, 9], [7, 8, 6]), ([8, 5, 9], [7, 5, 6]), ([8, 4, 6], [7, 5, None])]):
        owners["0.weight"][:], owners["1.weight"][:] = first, second
        run.publisher.step(step + 1, resync=resync)
        for name, ours in owners.items():
            assert_served(run, name, ours)


@pytest.mark.parametrize("exported", [{"keys": {"*": {7: 0, 8: 0}}}, {"keys": {"*": {8: 0}}, "unknown_row": {"*": 0}}])
def test_an_id_leaves_the_row_that_it_shared(training, exported):
    run, owners = training(partial(nn.Embedding, 3, 4), exported=exported), [7, None, 8]
    Publisher(run.model, run.stream, ids={"weight": ids_from(owners)}, resync=True)
    assert_served(run, "weight", owners)
    assert run.store.snapshot("m").tensor("weight")[0].tolist() == run.model.weight[0].tolist()


def test_renumbering_a_large_table_loses_no_id(training, large):
    owners = list(range(20))
    run = training(partial(nn.Embedding, 20, 4), exported={"keys": {"*": owners}}, ids={"weight": ids_from(owners)})
    owners.reverse()
    run.model.weight.data[:] = run.model.weight.data.flip(0)
    run.publish()
    assert_served(run, "weight", owners)


@pytest.mark.parametrize("seed", range(4))
def test_an_idle_row_that_changes_hands_is_late_but_never_anothers(training, large, lmdb, tmp_path, seed):
    """A row holds its id in the first column, which training leaves alone. Row 0 is for unknown ids."""
    owners, chance, known = [None, *range(1, 40)], random.Random(seed), 40

    def make():
        return nn.Embedding.from_pretrained(torch.arange(40.0)[:, None].repeat(1, 4), freeze=False)

    def exported():
        rows = {one: row for row, one in enumerate(owners) if one is not None}
        return {"keys": {"*": rows}, "unknown_row": {"*": 0}}

    run = training(make, exported=exported(), ids={"weight": ids_from(owners)}, resync_every=1000 if seed % 2 else None)
    for _ in range(40):
        row, other, trained = chance.sample(range(1, 40), 3)
        returning = chance.choice([one for one in range(1, known + 1) if one not in owners])
        owners[row], known = chance.choice([None, known, returning]), known + 1
        if chance.random() < 0.3:
            owners[row], owners[other] = owners[other], owners[row]
        run.model.weight.data[:, 0] = torch.tensor([one or 0 for one in owners])
        run.model(torch.tensor([0, trained]))[:, 1:].sum().backward()
        torch.optim.SGD(run.model.parameters(), 0.1).step()
        run.model.zero_grad()
        run.publish()
        if chance.random() < 0.2:
            assert models.export(
                lmdb, {"model": run.model.state_dict()}, tmp_path, run="r", step=run.steps, **exported()
            ).live
        run.stream.flush()
        vectors, found = lmdb.snapshot("m").lookup("model.weight", range(known), missing="default")
        assert vectors[:, 0].tolist() == (np.arange(known) * found).tolist()


def test_a_resync_needs_the_trainers_ids_once_a_stream_has_changed_them(training):
    run = training(partial(nn.Embedding, 3, 4), exported={"keys": {"*": [7, 8, 9]}})
    run.stream.delete_rows("weight", [8], step=1)
    run.stream.add_keys("weight", [99], [1])
    run.stream.add_rows("weight", [99], np.ones((1, 4), np.float32))
    with pytest.raises(ValueError, match="no telling whose"):
        Publisher(run.model, run.stream, resync=True)
    Publisher(run.model, run.stream, ids={"weight": ids_from([7, 8, 9])}, resync=True)
    assert_served(run, "weight", [7, 8, 9])


def test_a_resync_brings_back_a_row_once_its_erasure_is_lifted(training):
    run = training(partial(nn.Embedding, 3, 4), exported={"table": ["*"]})
    run.store.erase("m", "weight", [1, 2])
    run.store.lift("m", "weight", [1])
    Publisher(run.model, run.stream, resync=True)
    run.stream.flush()
    vectors, found = run.store.snapshot("m").lookup("weight", [1, 2])
    assert found.tolist() == [True, False] and vectors[0].tolist() == run.model.weight[1].tolist()


def test_an_erased_row_is_not_refilled(training):
    run = training(partial(nn.Embedding, 3, 4), exported={"keys": {"*": [7, 8, 9]}})
    optimizer = torch.optim.AdamW(run.model.parameters())
    run.store.erase("m", "weight", [8])
    for resync in (False, True):
        run.publisher = Publisher(run.model, run.stream, resync=resync)
        run.step(optimizer, [torch.arange(3)])
        run.stream.flush()
        assert run.store.snapshot("m").tensor("weight").any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("kind", ["FSDP", "fully_shard", "DTensor", "TorchRec"])
def test_a_sharded_model_is_refused(training, tmp_path, monkeypatch, kind):
    from torch.distributed import fsdp, tensor
    from torchrec.distributed import DistributedModelParallel

    run, cpu = training(models.Collected), torch.device("cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        shard = {
            "FSDP": partial(fsdp.FullyShardedDataParallel, device_id=cpu, use_orig_params=True),
            "fully_shard": partial(fsdp.fully_shard, mesh=mesh),
            "DTensor": partial(tensor.distribute_module, device_mesh=mesh),
            "TorchRec": partial(DistributedModelParallel, device=cpu),
        }
        model = shard[kind](models.Collected())
        with pytest.raises(ValueError, match="is sharded"):
            Publisher(model, run.stream, resync=True)
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_without_values_is_refused(training):
    with pytest.raises(ValueError, match=r"'user\.weight' is sharded or has no values"):
        Publisher(models.on_meta(models.Ranker), training(models.Ranker).stream)


def test_rows_that_only_another_rank_touched(lmdb, tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, str(rank), lmdb.location, tmp_path], env=variables)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    before, after = (lmdb.snapshot("m", version).tensor("module.weight") for version in (1, "live"))
    assert (before - after).nonzero()[0].tolist() == [9001, 9002]


def test_a_model_that_was_never_exported_is_refused(lmdb):
    with lmdb.stream("m", run="r") as stream, pytest.raises(kvexport.NotFoundError, match="export the model, and then"):
        Publisher(models.Ranker(), stream)
