"""Exports straight from a PyTorch job: each rank writes its own shards, and one commit publishes them all.

    KVEXPORT_STORE=redis://127.0.0.1 torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/pytorch_ranks.py

With LMDB or RocksDB, the store's directory must be one that all ranks share.
"""

import uuid

import torch
import torch.distributed as dist

import kvexport

MODEL = "ranker"
USERS_PER_RANK, ITEMS_PER_RANK, DIM = 500, 200, 8
EPOCHS, STEPS = 2, 50


class Ranker(torch.nn.Module):
    """This rank's users and items, and a head that every rank has a copy of."""

    def __init__(self, rank, world):
        super().__init__()
        self.user_ids = 10**12 + rank + world * torch.arange(USERS_PER_RANK)  # Sharded by id modulo the world size.
        self.first_item = rank * ITEMS_PER_RANK  # Sharded by ranges of rows.
        self.users = torch.nn.Embedding(USERS_PER_RANK, DIM)
        self.items = torch.nn.Embedding(ITEMS_PER_RANK, DIM)
        self.head = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(DIM, 1))

    def forward(self, users, items):
        return self.head(self.users(users) * self.items(items)).squeeze(1)


def export(store, model, step):
    rank, world = dist.get_rank(), dist.get_world_size()
    job = [uuid.uuid4().hex]  # Any name that the ranks agree on, and that no other export has.
    dist.broadcast_object_list(job)

    with store.writer(MODEL, job=job[0], part=rank, parts=world) as writer:
        writer.add_rows("user", model.user_ids, model.users.weight)
        writer.add_slice("item", (world * ITEMS_PER_RANK, DIM), (model.first_item, 0), model.items.weight, table=True)
        if rank == 0:
            for name, values in model.head.module.state_dict().items():
                writer.add(f"head.{name}", values)

    dist.barrier()
    if rank == 0:
        report = store.commit(MODEL, job[0], step=step)
        print(f"Step {step}: version {report.version} has {report.rows:,} rows; live: {report.live}")


def train(store):
    torch.manual_seed(dist.get_rank())
    model = Ranker(dist.get_rank(), dist.get_world_size())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(1, EPOCHS * STEPS + 1):
        users, items = torch.randint(USERS_PER_RANK, (256,)), torch.randint(ITEMS_PER_RANK, (256,))
        clicked = (users % 4 == items % 4).float()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(users, items), clicked).backward()
        optimizer.step()
        if step % STEPS == 0:
            export(store, model, step)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with kvexport.open_store() as store:
        train(store)
    dist.destroy_process_group()
