"""Learns online: users come and go, the trainer crashes and restarts, and a nightly export goes live under the stream.

python examples/pytorch_online.py
"""

from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import kvexport
import kvexport.torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.top = nn.Embedding(8, 4, sparse=True), nn.Linear(4, 1)

    def forward(self, users):
        return self.top(self.user(users))[:, 0]


class Trainer:
    """All that a checkpoint holds. Row 0 is kept for unknown users."""

    def __init__(self):
        self.model, self.step, self.row_of = Model(), 0, {}
        self.users = [None] * 8  # The user of each row.
        for user in range(9000, 9005):
            self.admit(user)

    def ids_of_rows(self, rows):
        return [self.users[row] for row in rows]

    def admit(self, user):
        if None not in self.users[1:]:
            grown = torch.cat([self.model.user.weight.detach(), torch.zeros(len(self.users), 4)])
            self.model.user = nn.Embedding.from_pretrained(grown, freeze=False, sparse=True)
            self.users += [None] * len(self.users)
        self.row_of[user] = row = self.users.index(None, 1)
        self.users[row] = user
        self.model.user.weight.data[row] = self.model.user.weight.data[0]

    def evict(self, user):
        self.users[self.row_of.pop(user)] = None

    def train(self):
        """One step, on made-up clicks. Two users are new at each, and at every fourth the oldest one leaves."""
        self.step += 1
        if self.step % 4 == 0:
            self.evict(next(iter(self.row_of)))
        for _ in range(2):
            self.admit(max(self.row_of) + 1 + int(torch.randint(3, ())))
        rows = torch.tensor([0, *list(self.row_of.values())[-6:]])
        self.model.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(self.model(rows), (rows % 2).float()).backward()
        torch.optim.SGD(self.model.parameters(), 0.1).step()


def export(trainer, store):
    with TemporaryDirectory() as directory:
        torch.save(trainer.model.state_dict(), path := Path(directory, "model.pt"))
        ids = {"keys": {"user.weight": trainer.row_of}, "unknown_row": {"user.weight": 0}}
        store.export(path, "clicks", run="run7", step=trainer.step, **ids)


@contextmanager
def publishing(trainer, store):
    """The same at the trainer's first start and after any crash."""
    ids = {"user.weight": trainer.ids_of_rows}
    with (
        store.stream("clicks", run="run7") as stream,
        kvexport.torch.Publisher(trainer.model, stream, ids=ids, resync=True) as publisher,
    ):

        def train_until(step):
            while trainer.step < step:
                trainer.train()
                publisher.step(trainer.step)
            stream.flush()

        yield train_until


def main():
    torch.manual_seed(0)
    trainer, everyone = Trainer(), range(9000, 9400)

    def compare(when):
        served.refresh()  # It would follow by itself within a second, but this example does not wait.
        expected = trainer.model(torch.tensor([trainer.row_of.get(user, 0) for user in everyone]))
        gap = (served(torch.tensor(everyone)) - expected).abs().max()
        known = store.snapshot("clicks").lookup("user.weight", everyone).found.sum()
        print(f"{when}: the store has {known} users, the trainer {len(trainer.row_of)}; scores differ by {gap:.6f}")

    with kvexport.open_store() as store:
        export(trainer, store)
        with kvexport.torch.attach(Model(), store, "clicks") as served:
            compare("Exported")

            with suppress(MemoryError), publishing(trainer, store) as train_until:
                train_until(20)
                checkpoint = deepcopy(trainer)
                train_until(31)
                compare("Streamed to step 31")
                raise MemoryError("the trainer crashes")

            trainer = checkpoint
            with publishing(trainer, store) as train_until:
                train_until(20)
                compare("Restarted from step 20")
                train_until(40)
                nightly = deepcopy(trainer)
                train_until(51)
                export(nightly, store)
                compare("Exported step 40 at step 51")


if __name__ == "__main__":
    main()
