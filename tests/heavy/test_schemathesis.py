"""Requests generated from our own OpenAPI document: none gives a 5xx, and every reply is as documented."""

import subprocess
import sys

import pytest

from tests.server.sample import scrape, write_sample
from tests.support.server import Server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"

# Invented names all end in 404, so a second run puts real ones in, to reach the code behind them.
REAL_NAMES = """
hooks = "hooks.py"
[parameters]
model = "ranker"
name = "tags"
version = "1"
"""
HOOKS = """
import msgpack
import schemathesis

TABLES = ["user", "words", "tags", "texts"]

@schemathesis.serializer("application/msgpack")
def pack(context, value):
    return msgpack.packb(value, default=str, unicode_errors="surrogatepass")

@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    if isinstance(body.get("tables"), dict):
        body.update(tables=dict(zip(TABLES, body["tables"].values())), version=1)
    for given, name in zip(body["inputs"] if isinstance(body.get("inputs"), list) else [], TABLES):
        if isinstance(given, dict):
            given.update(name=name, datatype="INT64")
"""


@pytest.mark.heavy
@pytest.mark.parametrize("config", ["", REAL_NAMES], ids=["invented names", "real names"])
def test_generated_requests(tmp_path, config):
    write_sample(tmp_path / "store")
    (tmp_path / "schemathesis.toml").write_text(config)
    (tmp_path / "hooks.py").write_text(HOOKS)
    with Server(tmp_path / "store") as server:
        options = ["--checks", CHECKS, "--max-examples", "100", "--seed", "1", "--phases", "examples,coverage,fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert (("kvexport_keys_total", "ranker", "words") in scrape(server)) == bool(config)
    assert "Traceback" not in server.log
