"""Checkpoints whose answers by raw id are known, whole and damaged."""

import random

import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.by_id import CASES, assert_answers, case_of, copied
from tests.checkpoints.damage import ROUNDS, damaged, has_checksums
from tests.checkpoints.loading import comparable, in_halves, opened

LIBRARIES = ("torchrec", "dynamicemb", "recis")
every_case = pytest.mark.parametrize(
    "name", sorted(path.name for path in CASES.iterdir() if path.name.startswith(LIBRARIES))
)


@every_case
def test_workers_can_share_the_reading(name):
    case = case_of(name)
    checkpoint = opened(CASES / name / case["source"], **case["options"])
    assert_answers(checkpoint, case, in_halves)


def outcome(source, options):
    try:
        checkpoint = opened(source, **options)
        entries = [*checkpoint.entries, *(key_map.vocabulary for key_map in checkpoint.key_maps)]
        return [key_map.fallback for key_map in checkpoint.key_maps], [
            (entry.name, where if isinstance(where, tuple) else comparable(where), comparable(values))
            for entry in entries
            for stream in entry.streams
            for where, values in stream.read()
        ]
    except CheckpointError as error:
        assert not isinstance(error.__cause__, MemoryError)
        return None


@pytest.mark.timeout(60 + ROUNDS * 2)
@every_case
def test_damage_is_refused_or_harmless(name, tmp_path):
    source, options = copied(name, tmp_path), case_of(name)["options"]
    right = outcome(source, options)
    files = sorted(path for path in (tmp_path / name / "model").rglob("*") if path.is_file())
    choose = random.Random(name)
    for _ in range(ROUNDS):
        path = choose.choice(files)
        original, checked = path.read_bytes(), has_checksums(path)
        how, data = damaged(original, choose)
        path.write_bytes(data)
        result = outcome(source, options)
        if checked or (how.startswith("cut") and path.name != ".metadata"):
            assert result in (None, right), f"{path.name}: {how} changed the result"
        path.write_bytes(original)
