"""An index whose records are wrong under right checksums, as a faulty writer would leave it."""

import contextlib
import json
import random
import shutil

import pytest

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.index import read_index
from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import CASES, Read, RepeatedKeyError
from tests.support.bundles import field, write_index

BUNDLES = [case for case in CASES if 0 < sum(index.stat().st_size for index in case.rglob("*.index")) < 10_000]
ROUNDS = 40
NUMBERS = [0, 1, 2, 7, 9, 21, -1, 2**31, 2**40, 2**63 - 1]


def altered(records, rng):
    key = rng.choice(list(records))
    value, number = records[key], rng.choice(NUMBERS)
    at = rng.randrange(len(value))
    others = {name: record for name, record in records.items() if name != key}
    return others | rng.choice(
        [
            {},
            {key: value[:at]},
            {key: value[:at] + rng.randbytes(1) + value[at + 1 :]},
            {key: value + field(rng.choice([1, 3, 4, 5, 100]), number)},
            {key: value + field(2, field(2, field(1, number)))},
            {key: value + field(7, field(1, field(2, number)) * rng.randrange(3))},
            {key: rng.choice(list(records.values()))},
            {key.replace(rng.choice([b"0", b"1", b"/"]), rng.choice([b"0", b"999999999", b"\xff"]), 1): value},
        ]
    )


@pytest.mark.heavy
@pytest.mark.parametrize("case", BUNDLES, ids=lambda case: case.name)
def test_outcome_is_a_refusal_or_entries_true_to_their_description(case, tmp_path):
    copy = shutil.copytree(case, tmp_path / "case")
    source = copy / json.loads((case / "expected.json").read_bytes())["source"]
    indexes = [file.path for file in Read(source).checkpoint.files if file.name.endswith(".index")]
    rng, refusals = random.Random(case.name), 0
    for _ in range(ROUNDS):
        index = rng.choice(indexes)
        records = read_index(Location(index))
        write_index(index, altered(records, rng))
        try:
            with contextlib.suppress(RepeatedKeyError):
                Read(source, partition_strategy=rng.choice(["div", "mod"])).everything()
        except CheckpointError:
            refusals += 1
        write_index(index, records)
    assert refusals
