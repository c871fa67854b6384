"""The server's two pages stay true."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
HTTP, DEPLOYMENT = ((DOCS / name).read_text() for name in ("reference/http.md", "guides/deployment.md"))
RUNNERS = {
    "sh": ("example.sh", ["sh"]),
    "python": ("example.py", [sys.executable]),
    "js": ("example.mjs", ["node"]),
    "java": ("Lookup.java", ["java"]),
    "go": ("example.go", ["go", "run"]),
}

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", HTTP.partition("\n## gRPC")[0], re.DOTALL)
EXAMPLES = [
    pytest.param(language, code, output, id=language, marks=[pytest.mark.heavy] * (language not in ("sh", "python")))
    for (language, code), (_, output) in zip(BLOCKS[::2], BLOCKS[1::2], strict=True)
]


def offline_go(folder):
    """Go then fetches nothing. Only a file in its folder of settings turns its telemetry off."""
    for settings in (".config", "Library/Application Support"):
        (folder / settings / "go/telemetry").mkdir(parents=True)
        (folder / settings / "go/telemetry/mode").write_text("off")
    home = {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder / ".config")}
    return home | {"GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": "0", "GOCACHE": str(folder / "cache")}


@pytest.mark.parametrize(("language", "code", "output"), EXAMPLES)
def test_an_example_prints_what_follows_it(sample_server, tmp_path, language, code, output):
    name, runner = RUNNERS[language]
    (tmp_path / name).write_text(code.replace("http://127.0.0.1:8000", sample_server.url))
    env = os.environ | (offline_go(tmp_path) if language == "go" else {})
    assert json.loads(subprocess.check_output([*runner, tmp_path / name], env=env)) == json.loads(output)


def test_every_metric_is_listed(sample_server):
    served = re.findall(r"^# TYPE (\w+)", sample_server.http.get("/metrics").text, re.MULTILINE)
    assert set(served) == set(re.findall(r"`(kvexport_\w+)`", DEPLOYMENT))
