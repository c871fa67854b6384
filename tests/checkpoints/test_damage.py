"""Every case of the corpus, truncated and altered at seeded places.

The outcome is a CheckpointError or a result: no other exception, no hang, no large allocation, and no other result
than the right one where a checksum covers the damage. KVEXPORT_DAMAGE_ROUNDS=500 searches for longer.
"""

import random
import shutil
import tracemalloc

import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.damage import ROUNDS, damaged, has_checksums
from tests.checkpoints.loading import CORPUS, comparable, opened, source_of

MAX_ALLOCATED = 64 << 20
CASES = sorted(path.parent.name for path in CORPUS.glob("*/expected.json"))


def outcome(source, options):
    """Everything that an export would take from the source, or None if it is refused."""
    tracemalloc.start()
    try:
        return {
            (entry.name, entry.shape, entry.optimizer): [
                (where if isinstance(where, tuple) else comparable(where), comparable(values))
                for stream in entry.streams
                for where, values in stream.read()
            ]
            for entry in opened(source, **options).entries
        }
    except CheckpointError as error:
        assert not isinstance(error.__cause__, MemoryError)
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_ALLOCATED


@pytest.mark.timeout(60 + ROUNDS * 2)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.heavy
def test_damage_is_refused_or_harmless(case, tmp_path):
    source, options = source_of(case)
    source = shutil.copytree(CORPUS / case, tmp_path / case) / source
    right = outcome(source, options)
    files = sorted(path for path in (tmp_path / case / "model").rglob("*") if path.is_file() and path.stat().st_size)
    choose = random.Random(case)
    for _ in range(ROUNDS // 4 if case.startswith("keras") else ROUNDS):  # HDF5 takes a process each time.
        path = choose.choice(files)
        original, checked = path.read_bytes(), has_checksums(path)
        how, data = damaged(original, choose)
        path.write_bytes(data)
        print(path.name, how)
        result = outcome(source, options)
        assert not checked or result in (None, right), f"{path.name}: {how} changed the result"
        path.write_bytes(original)
