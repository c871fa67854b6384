"""`attach` gives the model's scores or an error, whatever the model does with its weights and its ids."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import kvexport
from tests.support.server import Server

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
IDS = {500 + row: row for row in range(2, 10)}  # Row 0 pads, and row 1 is for unknown ids.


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
def both(lmdb, tmp_path):
    """The template has random weights of its own, so that a pass which uses them goes unnoticed by PyTorch."""

    def make_both(make, ids=None, keyed="user.weight", unknown_row=1, **options):
        keys = {"keys": {keyed: ids}, "unknown_row": {keyed: unknown_row}} if ids else {}
        lmdb.promote("m", models.export(lmdb, model := make(), tmp_path, **keys).version)
        return attach(make(), lmdb, "m", **options), model.eval()

    return make_both


def scorer(forward, user=None, change=lambda model: None):
    """Gives what makes a model with this `forward`."""

    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.bias, self.head = (
                user() if user else nn.Embedding(10, 4),
                nn.Embedding(10, 1),
                nn.Linear(4, 1),
            )
            self.offsets = nn.Parameter(torch.rand(10))
            change(self)

    Scorer.forward = Scorer.score = forward
    return Scorer


def plain(self, ids):
    return self.head(self.user(ids))


def compile_method(model):
    model.head.forward = torch.compile(model.head.forward, backend="eager")


def hook_over_model(model):
    model.head.register_forward_hook(lambda _, __, output: output + model.offsets[0])


def keep_view(model):
    model.kept = model.head.weight.detach().T


def keep_product(model):
    model.kept = model.head.weight.T * 2


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("change", [compile_method, hook_over_model, keep_view, keep_product])
def test_a_pass_that_uses_the_templates_weights_is_refused(both, change, mode):
    forward = (lambda self, ids: self.user(ids) @ self.kept) if change in (keep_view, keep_product) else plain
    served, _ = both(scorer(forward, change=change))
    for call in (served, served, served.pinned().model.score):
        with getattr(torch, mode)(), pytest.raises(ValueError, match="of the model that was given to attach"):
            call(torch.arange(3))


def test_each_kind_of_pass_is_watched(both):
    def forward(self, ids, scored=False):
        try:
            return plain(self, ids) if scored else self.user(ids)
        except ValueError:
            return None

    served, model = both(scorer(forward, change=compile_method))
    models.assert_scores_equal(served, model, torch.arange(3))
    with pytest.raises(ValueError, match=r"'head\.\w+' of the model that was given"):
        served(torch.arange(3), scored=True)
    with pytest.raises(ValueError, match=r"'head\.\w+' of the model that was given"):
        served.pinned().model.head(torch.ones(4))


def test_the_branches_of_cond_are_watched(both):
    def forward(self, ids):
        return torch.cond(ids.sum() > 0, lambda rows: self.head(rows), lambda rows: rows[:, :1] * 2, (self.user(ids),))

    models.assert_scores_equal(*both(scorer(forward)), torch.arange(3))
    with pytest.raises(ValueError, match="of the model that was given"):
        both(scorer(forward, change=compile_method))[0](torch.arange(3))


def test_a_fused_collection_is_refused(both):
    from torchrec import EmbeddingBagConfig
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    table = EmbeddingBagConfig(name="t", embedding_dim=8, num_embeddings=24, feature_names=["h", "f", "g"])
    user = partial(FusedEmbeddingBagCollection, [table], torch.optim.SGD, {"lr": 0.1}, device=torch.device("cpu"))
    with pytest.raises(ValueError, match="attach the plain model"):
        both(scorer(lambda self, ids: self.user(ids).values(), user))[0](models.jagged(torch.arange(24)))


@pytest.mark.parametrize("how", ["script", "trace", "compile"])
def test_scripted_and_compiled_modules_use_the_version(both, how):
    def convert(model):
        options = {"trace": {"example_inputs": torch.ones(4)}, "compile": {"backend": "eager", "fullgraph": True}}
        model.head = getattr(torch if how == "compile" else torch.jit, how)(model.head, **options.get(how, {}))

    served, model = both(scorer(plain, change=convert))
    for _ in range(2):
        models.assert_scores_equal(served, model, torch.arange(10))


def test_torchscript_that_cannot_use_the_version_is_refused(both):
    with pytest.raises(ValueError, match="'head' is frozen"):
        both(scorer(plain, change=lambda m: setattr(m, "head", torch.jit.freeze(torch.jit.script(m.head.eval())))))
    with pytest.raises(ValueError, match=r"does not take 'user\.weight'"):
        both(scorer(plain, lambda: torch.jit.script(nn.Embedding(10, 4))), IDS)


def test_extra_state_and_loading_hooks(both):
    class Scaled(nn.Embedding):
        def __init__(self):
            super().__init__(10, 4)
            self.settings, self.shift = {"scale": float(torch.rand(()))}, nn.Parameter(torch.rand(4))
            self.register_buffer("doubled", 2 * self.shift.detach(), persistent=False)
            self.register_load_state_dict_post_hook(Scaled.double)

        def double(self, _):
            self.doubled.copy_(2 * self.shift)

        def get_extra_state(self):
            return torch.tensor(self.settings["scale"])

        def set_extra_state(self, state):
            self.settings["scale"] = float(state)

        def forward(self, ids):
            return super().forward(ids) * self.settings["scale"] + self.doubled

    served, model = both(Scaled)
    pinned, (_, later) = served.pinned(), both(Scaled)
    served.refresh()
    models.assert_scores_equal(served, later, torch.arange(10))
    models.assert_scores_equal(pinned, model, torch.arange(10))
    Scaled.get_extra_state = lambda self: self.settings
    with pytest.raises(ValueError, match="has a dict as '_extra_state'"):
        both(Scaled)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("ids", [None, IDS])
def test_jagged_ids(both, kind, ids, mode):
    served, model = both(
        scorer(lambda self, ids: self.user(ids), partial(getattr(nn, kind), 10, 4, padding_idx=0)), ids
    )
    rows = [torch.tensor([2, 0]), torch.tensor([3, 4, 5])]
    jagged = partial(torch.nested.nested_tensor, layout=torch.jagged)
    asked, expected = jagged([row + 500 * (row > 0) for row in rows] if ids else rows), model(jagged(rows))
    for _ in range(2):
        with getattr(torch, mode)():
            got = served(asked)
        assert got.values().equal(expected.values()) if got.is_nested else got.equal(expected)


def padded(kind, **options):
    def make():
        layer = getattr(nn, kind)(10, 4, padding_idx=0, **options)
        layer.weight.data[0] = 7  # It need not be zeros.
        return layer

    return scorer(lambda self, ids: self.user(ids), make)


@pytest.mark.parametrize("unknown_row", [0, 1])
@pytest.mark.parametrize("layer", [("Embedding", {}), *(("EmbeddingBag", {"mode": m}) for m in ("sum", "mean", "max"))])
def test_raw_ids_are_padded_as_rows_were(both, layer, unknown_row):
    served, model = both(padded(layer[0], **layer[1]), IDS, unknown_row=unknown_row)
    expected = model(torch.tensor([[2, 3, 0, 0], [0, 0, 0, 0], [9, unknown_row, 0, 4]]))
    assert served(torch.tensor([[502, 503, 0, 0], [0, 0, 0, 0], [509, 77, 0, 504]])).equal(expected)
    assert served.missing_ids == {"user.weight": 1}


def test_padding_through_a_client(both, lmdb):
    _, model = both(make := padded("EmbeddingBag"), IDS)
    with Server(lmdb.location) as server, kvexport.Client(server.url) as client, attach(make(), client, "m") as served:
        assert served(torch.tensor([[502, 77, 0]])).equal(model(torch.tensor([[2, 1, 0]])))


@pytest.mark.parametrize(("ids", "kind"), [({0: 2, 5: 3}, "Embedding"), ({9: 0, 0: 2, 5: 3}, "EmbeddingBag")])
def test_an_id_that_may_be_padding_needs_a_choice(both, ids, kind):
    padding = 9 if 9 in ids else -1
    with pytest.raises(ValueError, match=rf"{max(padding, 0)} is an id of 'user\.weight', but may also be its padding"):
        both(padded(kind), ids)[0](torch.tensor([[5, max(padding, 0)]]))
    served, model = both(padded(kind), ids, padding={"user": padding})
    assert served(torch.tensor([[0, 5, padding]])).equal(model(torch.tensor([[2, 3, 0]])))


def test_a_mask_must_follow_the_padding(both):
    make = scorer(lambda self, ids: self.user(ids) * (ids != 0)[:, None], partial(nn.Embedding, 10, 4, padding_idx=0))
    served, model = both(make, IDS)
    assert served(torch.tensor([502, 0])).equal(model(torch.tensor([2, 0])))
    with pytest.raises(ValueError, match="with 0, which no longer pads them"):
        both(make, IDS, padding={"user": -1})[0](torch.tensor([502, -1]))
    with pytest.raises(ValueError, match=r"'bias\.weight', whose layer has no padding_idx"):
        both(make, IDS, padding={"bias": -1})


MISUSES = {
    "table": lambda self, x: self.user(x[:, 0]) + self.bias(x[:, 0]),
    "table first": lambda self, x: self.bias(x[:, 0]) + self.user(x[:, 0]),
    "parameter": lambda self, x: self.user(x[:, 0]).sum(1) + self.offsets[x[:, 0]],
    "two copies": lambda self, x: self.user(x.float()[:, 0].long()) + self.bias(x.int()[:, 0].contiguous()),
    "remainder": lambda self, x: self.user(x[:, 0]) + self.bias(x[:, 0] % 3),
    "joined": lambda self, x: self.user(x[:, [0]]).sum() + self.bias(torch.cat([x[:, 1], x[:, 0]])),
    "unique": lambda self, x: self.user(x[:, 0].unique()).sum() + self.bias(x[:, 0].sort()[0]),
    "masked": lambda self, x: self.user(x[:, 0]) + self.bias(x.masked_fill(x < 0, 0).T.flatten()[:2]),
    "added": lambda self, x: self.user(x[:, 0]).sum() + torch.zeros(10).index_add(0, x[:, 0], torch.ones(2)),
    "scattered": lambda self, x: self.user(x[:, 0]).sum() + torch.zeros(10).scatter_add(0, x[:, 0], torch.ones(2)),
    "one hot": lambda self, x: self.user(x[:, 0]).sum() + nn.functional.one_hot(x[:, 0], 10),
    "sum": lambda self, x: self.user(x[:, 0]) + self.bias(x[:, 1] + x[:, 0]),
    "crossed": lambda self, x: self.user(x[:, 0]) + self.bias((x * torch.tensor([3, 7])).sum(1) % 10),
    "floats": lambda self, x: self.user(x[:, 0]) + self.bias((x[:, 0] / 2).floor().long()),
    "chosen": lambda self, x: self.user(x[:, 0]) + self.bias(torch.where(x[:, 1] > 1, x[:, 1], x[:, 0])),
    "list": lambda self, x: self.user(x[:, 0]) + self.bias(torch.tensor(x[:, 0].tolist())),
    "list first": lambda self, x: self.user(torch.LongTensor(x[:, 0].tolist())) + self.bias(x[:, 0]),
    "list of floats": lambda self, x: self.user(x[:, 0]) + self.bias(torch.Tensor(x[:, 0].tolist()).long()),
    "list index": lambda self, x: self.user(x[:, 0]).sum(1) + self.offsets[x[:, 0].tolist()],
    "python": lambda self, x: self.user(x[:, 0]) + self.bias(torch.tensor([int(one) % 4 for one in x[:, 0]])),
    "numpy": lambda self, x: self.user(x[:, 0]) + self.bias(torch.from_numpy(np.asarray(x[:, 0]) - 1)),
    "one by one": lambda self, x: self.user(x[:, 0]).sum(1) + torch.stack([self.offsets[one] for one in x[:, 0]]),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_raw_id_never_indexes_by_row_number(both, misuse):
    for load, mode in (((), nullcontext), (["bias"], torch.inference_mode)):
        served, _ = both(scorer(MISUSES[misuse]), {row + 1: row for row in range(10)}, load=load)
        with mode(), pytest.raises(ValueError, match=r"the raw ids of 'user\.weight' also index"):
            served(torch.tensor([[5, 1], [6, 2]]))


def test_other_columns_and_masks_may_index_by_row_number(both):
    def forward(self, x):
        x = torch.stack([x[:, 0], x[:, 1]], 1).int().long()
        return self.user(x[:, [0]])[:, 0] + self.bias(x[:, [1]])[:, 0] + self.bias((x[:, 0] > 0).cumsum(0))

    served, model = both(scorer(forward), {row + 1: row for row in range(10)})
    assert served(torch.tensor([[5, 5], [6, 6]])).equal(model(torch.tensor([[4, 5], [5, 6]])))


def test_tables_with_the_same_ids_share_them(both):
    served, model = both(scorer(MISUSES["table"]), IDS, keyed="[ub]*.weight")
    assert served(torch.tensor([[505]])).equal(model(torch.tensor([[5]])))


def test_positions_are_not_taken_for_ids(both):
    served, _ = both(scorer(lambda self, ids: self.user(ids) @ self.user(torch.arange(10)).T), IDS)
    with pytest.raises(ValueError, match="positions that it counted itself"):
        served(torch.tensor([505]))


def test_a_loaded_table_still_takes_ids(both):
    served, model = both(scorer(lambda self, ids: self.user(ids) @ self.user.weight.T), IDS, load=["user"])
    assert served(torch.tensor([505, 77])).equal(model(torch.tensor([5, 1])))
    for pick in (
        lambda self, ids: self.user.weight.index_select(0, ids),
        lambda self, ids: (2 * self.user.weight)[ids],
    ):
        with pytest.raises(ValueError, match="picks its rows by number"):
            both(scorer(pick), IDS, load=["user"])[0](torch.tensor([5]))
    served, model = both(scorer(plain), {f"token {row}": row for row in range(10)}, load=["user"])
    models.assert_scores_equal(served, model, torch.arange(10))


def test_a_loaded_table_must_have_every_id(both, lmdb):
    served, _ = both(scorer(plain), IDS, load=["user"])
    with lmdb.stream("m") as stream:
        stream.add_rows("user.weight", [77], [[1, 2, 3, 4]])
    with pytest.raises(ValueError, match="1 streamed ids have no row in it"):
        served.refresh()


def test_missing_differs_by_table_and_is_counted(both):
    make = scorer(lambda self, users, others: (self.user(users), self.bias(others)))
    served, _ = both(make, IDS, missing={"user": "zeros", "*": "error"})
    assert served(torch.tensor([7, 502, 7]), torch.tensor([1]))[0].any(1).tolist() == [False, True, False]
    with pytest.raises(kvexport.NotFoundError, match=r"'bias\.weight' lacks the key 10"):
        served(torch.tensor([502]), torch.tensor([10]))
    assert served.missing_ids == {"user.weight": 2, "bias.weight": 1}
    with pytest.raises(ValueError, match="missing has 'users', which matches no"):
        both(make, missing={"users": "zeros"})


CONSTANTS = {
    "made": lambda self, ids: self.user(ids) + self.user(torch.tensor([2])),
    "filled": lambda self, ids: self.user(ids) + self.user(torch.ones_like(ids) + 1),
    "buffer": lambda self, ids: self.user(ids) + self.user(self.rows[:1]),
    "joined": lambda self, ids: self.user(torch.cat([ids.new_full([1], 2), ids])),
    "masked": lambda self, ids: self.user(ids.masked_fill(ids > 505, 1)),
    "chosen": lambda self, ids: self.user(torch.where(ids > 505, 1, ids)),
    "padded": lambda self, ids: self.user(nn.functional.pad(ids, (0, 1))),
    "after a list": lambda self, ids: self.user(torch.tensor([2, *ids.tolist()])),
}


def with_rows(model):
    model.register_buffer("rows", torch.tensor([2, 3]))


@pytest.mark.parametrize("constant", CONSTANTS)
def test_a_constant_is_not_taken_for_an_id(both, constant):
    served, _ = both(scorer(CONSTANTS[constant], change=with_rows), IDS)
    for mode in (nullcontext, torch.inference_mode):
        with mode(), pytest.raises(ValueError, match=r"'user\.weight' takes ids, but the pass gives it the constant"):
            served(torch.tensor([505, 506]))


def written_into_zeros(self, ids, kinds):
    both = ids.new_zeros(3, 2)
    both[torch.tensor([True, False, True])] = torch.stack([ids, kinds], 1)
    return self.user(both[:, 0]) + self.bias(both[:, 1])


def masked_by_hand(self, ids, kinds):
    mask = kinds.clamp(max=1)
    return self.user(mask * ids) + self.bias(mask.cumsum(0))


ORDINARY = {
    "padded": lambda self, ids, _: self.user(nn.utils.rnn.pad_sequence([ids, ids[:1]]).where(ids > 0, 0)),
    "written": written_into_zeros,
    "masked": masked_by_hand,
    "lists": lambda self, ids, kinds: self.user(torch.tensor(ids.tolist())) + self.bias(torch.tensor(kinds.tolist())),
    "numpy": lambda self, ids, kinds: self.user(torch.from_numpy(ids.numpy()[:1])) + self.user(ids) + self.bias(kinds),
    "constants": lambda self, ids, _: (
        self.user(ids) + self.bias(self.rows) + self.bias(torch.tensor([int(ids.max()) * 0]))
    ),
    "sparse": lambda self, ids, _: self.user(ids.to_sparse().to_dense()),
    "nested": lambda self, ids, _: self.user(torch.nested.as_nested_tensor([ids, ids[:1]]).to_padded_tensor(0)),
    "repeated": lambda self, ids, kinds: self.user(ids.repeat_interleave(kinds)) + self.bias(kinds).sum(),
    "one by one": lambda self, ids, _: torch.cat([self.user(torch.full([1], int(one))) for one in ids]),
}


@pytest.mark.parametrize("use", ORDINARY)
def test_ids_may_take_any_way_to_their_own_table(both, use):
    make, kinds = scorer(ORDINARY[use], partial(nn.Embedding, 10, 4, padding_idx=0), with_rows), torch.tensor([2, 0])
    for mode in (nullcontext, torch.inference_mode):
        served, model = both(make, IDS)
        with mode():
            assert served(torch.tensor([505, 506]), kinds).equal(model(torch.tensor([5, 6]), kinds))


def test_ids_may_be_given_as_python_values(both):
    make = scorer(lambda self, one, some: self.user(torch.full([2], one)) + self.user(torch.as_tensor(some)))
    for kind in (list, np.array):
        served, model = both(make, IDS)
        assert served(502, kind([505, 506])).equal(model(2, [5, 6]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_watched_transformer_takes_its_fast_path_too(both, compiled):
    def add_encoder(model):
        model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        if compiled:
            model.encoder = torch.compile(model.encoder, backend="eager")

    make = scorer(lambda self, ids: self.encoder(self.user(ids), src_key_padding_mask=ids == 0), change=add_encoder)
    served, model = both(make)
    for _ in range(2):
        models.assert_scores_equal(served, model, torch.tensor([[2, 3, 0], [4, 0, 0]]))
