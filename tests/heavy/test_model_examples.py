"""The examples that serve a whole model, and the guides that quote them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("framework", ["pytorch", "keras"])
def test_the_scorer_equals_the_trainer_at_each_stage(framework, lmdb_url):
    variables = os.environ | {"KVEXPORT_STORE": lmdb_url, "KERAS_BACKEND": "tensorflow"}
    printed = subprocess.check_output([sys.executable, f"examples/{framework}_ranker.py"], cwd=ROOT, env=variables)
    scores, gaps = zip(*re.findall(rb"scores (\S+) first, and is within (\S+)", printed), strict=True)
    exported, earlier, later, rolled_back = scores
    assert len({exported, earlier, later}) == 3
    assert rolled_back == earlier
    assert all(float(gap) < 1e-5 for gap in gaps)


def test_learning_online_survives_a_crash_and_a_nightly_export(lmdb_url):
    variables = os.environ | {"KVEXPORT_STORE": lmdb_url}
    printed = subprocess.check_output(
        [sys.executable, "examples/pytorch_online.py"], cwd=ROOT, env=variables, text=True
    )
    stages = re.findall(r"has (\d+) users, the trainer (\d+); scores differ by (\S+)", printed)
    assert [int(stored) for stored, _, _ in stages] == [5, 60, 40, 95]
    assert all(stored == trained and float(gap) < 1e-5 for stored, trained, gap in stages)


@pytest.mark.parametrize("framework", ["PyTorch", "Keras"])
def test_the_guide_quotes_its_examples(framework):
    guide = (ROOT / "docs/guides/models.md").read_text().partition(f"\n## {framework}\n")[2].partition("\n## ")[0]
    quoted = "".join(re.findall(r"^```python\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)).splitlines()
    written = "".join(path.read_text() for path in ROOT.glob(f"examples/{framework.lower()}_*.py")).splitlines()
    assert quoted
    assert set(map(str.strip, quoted)) <= set(map(str.strip, written))
