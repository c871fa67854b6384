"""`make run`, and the checkpoint that it serves by default."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.redis import free_port
from tests.support.services import serving

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "recommender.npz"


@pytest.fixture
def make_run(tmp_path):
    """Runs it in this environment instead of installing one, then the curl line that it prints, in a shell."""

    def run(*variables, **environment):
        port, log = free_port(), tmp_path / "log"
        words = [
            "make",
            "run",
            "--assume-old=.venv/with-formats",
            f"BIN={shlex.quote(str(Path(sys.executable).parent))}",
        ]
        words += [f"PORT={port}", f"STORE={tmp_path / 'my store'}", *variables]
        environment |= {name: os.environ[name] for name in ("PATH", "HOME")}
        with log.open("w") as out, serving(words, port, cwd=ROOT, env=environment, stdout=out):
            (line,) = re.findall(r"^  curl .*", log.read_text(), re.MULTILINE)
            return json.loads(subprocess.check_output(line, shell=True, env=environment))

    return run


def test_the_example_is_served(make_run):
    rows = make_run()["tables"]["user_embedding"]
    assert_array_equal(np.float32(rows["vectors"]), np.load(EXAMPLE)["user_embedding"][:2])


def test_the_curl_line_suits_string_keys_and_api_keys(make_run, tmp_path):
    source = tmp_path / "it's mine.txt"
    source.write_text("a&b'$c 1.5 2.5\nnaïve+#? 1.5 2.5\n", "utf-8")
    (rows,) = make_run(f"SOURCE={source}", KVEXPORT_API_KEYS="one,two")["tables"].values()
    assert (rows["vectors"], rows["found"]) == ([[1.5, 2.5]] * 2, [True] * 2)


def test_the_curl_line_suits_a_checkpoint_without_tables(make_run, tmp_path):
    np.savez(tmp_path / "dense.npz", **{"head/bias [0]": np.arange(3.0)})
    reply = make_run(f"SOURCE={tmp_path / 'dense.npz'}", "FLAGS=--model mine")
    assert (reply["model"], reply["values"]) == ("mine", [0, 1, 2])


def test_the_checkpoint_is_what_its_script_trains(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples" / "train_recommender.py"))["main"](tmp_path / "again.npz")
    trained, guessed = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert trained < guessed / 3
    again, kept = np.load(tmp_path / "again.npz"), np.load(EXAMPLE)
    assert again.files == kept.files
    for name in kept.files:
        assert_allclose(again[name], kept[name], atol=1e-4)
