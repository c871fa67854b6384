import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from kvexport.cli import main
from tests.support.redis import RedisServer, free_port
from tests.support.tables import checkpoint, command, run

CORPUS = Path(__file__).parents[1] / "corpus"
ROWS = np.float32([[1.5, 2], [3, 4]])


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVEXPORT_STORE", raising=False)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    checkpoint(tmp_path / "run7", {"t": ([-1, 2**53 + 1], ROWS)})
    return invoke


def test_a_week_at_the_command_line(cli, tmp_path):
    assert "no models" in cli("list")
    assert cli("export", "run7", "--json").items() >= {"model": "run7", "version": 1, "rows_written": 2}.items()
    assert cli("lookup", "run7", "t", -1, 5) == "-1: 1.5 2.0\n5: not found\n"
    assert cli("lookup", "run7", "t", 2**53 + 1, "--json")["tables"]["t"]["vectors"] == [[3, 4]]

    checkpoint(tmp_path / "run7", {"t": ([-1, 7], ROWS * np.float32([[1], [np.nan]]))}, step=2)
    assert "NaN" in cli("export", "run7", "--delta", "--json", status=3)["held_back"][0]
    assert cli("diff", "run7", 1, 2, "--json")["tables"]["t"]["added"] == 1
    cli("promote", "run7", 2, "--label", "canary")
    cli("promote", "run7", "canary")
    assert "is whole, and equals run7" in cli("verify", "run7", "--against", "run7")
    assert cli("rollback", "run7", "--hold", "--json")["version"] == 1
    assert "'t': it differs" in cli("verify", "run7", "--against", "run7", status=1)
    assert "On hold" in cli("list", "run7")
    assert [model["labels"] for model in cli("list", "--json")["models"]] == [{"live": 1, "canary": 2}]

    assert "is live in rocksdb://" in cli("copy", "run7", "--to", "rocksdb://other")
    cli("restore", "run7", "--out", "back.safetensors", "--store", "rocksdb://other")
    cli("verify", "run7", "--against", "back.safetensors")
    cli("unlabel", "run7", "canary")
    assert cli("prune", "run7", "--keep", 0, "--json")["removed"] == [2]
    cli("delete", "run7", status=2)
    cli("delete", "run7", "--yes")
    assert "no model 'run7'" in cli("list", "run7", status=1)


def test_inspect_shows_each_decision_and_writes_nothing(cli, tmp_path):
    found = cli("inspect", CORPUS / "tf1_partitioned/model", "--table", "dense/kernel", "--store", "s", "--json")
    decisions = {entry["name"]: (entry["kind"], entry["left_out"]) for entry in found["entries"]}
    assert decisions["dense/kernel"] == decisions["input/user_embedding"] == ("table", None)
    assert decisions["dense/bias/Adam"] == ("tensor", "optimizer state")
    assert found["estimated_bytes"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["run7"]
    assert "Left out the optimizer state (10 tensors, 8.64 kB)" in cli("export", CORPUS / "tf1_partitioned/model")


def test_a_name_cannot_steer_the_terminal(cli, tmp_path):
    checkpoint(tmp_path / "odd", {"\x1b[2J\n[b]": ([1], ROWS[:1])})
    cli("export", "odd")
    for output in (cli("inspect", "odd"), cli("list", "odd")):
        assert r"\x1b[2J\n[b]" in output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nothing"], 1, "nothing: no such file"),
        (["run7/model.ckpt-1.index", "--store", "run7"], 1, "not a kvexport store"),
        (["run7", "--store", "mysql://x"], 1, "Unknown store scheme"),
        (["run7", "--store", f"redis://u:hunter2@127.0.0.1:{free_port()}?timeout=0.2"], 1, "127.0.0.1"),
        (["run7", "--dtype", "int3"], 2, "--dtype takes"),
        (["run7", "--partition-strategy", "odd"], 2, "--partition-strategy takes"),
        (["run7", "--model", "a/b"], 2, "cannot name a model"),
    ],
)
def test_a_failure_is_one_plain_message(cli, arguments, status, message):
    result = run("export", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and result.stderr.count("Error:") == 1
    assert "Traceback" not in result.stderr and "hunter2" not in result.stderr


def test_the_whole_url_reaches_the_workers(cli, monkeypatch):
    with RedisServer("--requirepass", "hunter2") as server:
        monkeypatch.setenv("KVEXPORT_STORE", f"redis://:hunter2@127.0.0.1:{server.port}/3?prefix=team")
        assert "hunter2" not in cli("export", "run7", "--workers", 2) + cli("list", "run7")
        assert server.client(password="hunter2").dbsize() == 0
        keys = server.client(password="hunter2", db=3).keys()
        assert keys and all(key.startswith(b"team") for key in keys)


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(cli):
    assert run("export", "run7").stderr == "reading 32 B\nwriting 32 B\n"
    ours, theirs = pty.openpty()
    subprocess.run(command("export", "run7"), stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    drawn = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "━" in drawn and "0:00:00" in drawn


def test_help_and_the_package_import_nothing_heavy():
    program = "import sys, kvexport.cli; print(*sys.modules); kvexport.open_store; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    for_help, for_training = (set(line.split()) for line in output.splitlines())
    assert "numpy" not in for_help
    assert not for_training & {"fastapi", "httpx", "redis", "lmdb", "rocksdict", "pyarrow", "ml_dtypes"}
