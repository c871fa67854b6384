"""A mirror's lag."""

import re
import shutil
import subprocess

import httpx

from tests.mirror.ends import publish
from tests.support.redis import HOST, free_port, wait_until
from tests.support.tables import command


def test_the_lag_grows_while_passes_fail(source, target, tmp_path):
    def lag():
        try:
            text = httpx.get(f"http://{HOST}:{port}/metrics", trust_env=False).text
        except httpx.TransportError:
            return None
        return (found := re.search(r'^kvexport_mirror_lag_seconds{model="m"} (.+)$', text, re.M)) and float(found[1])

    publish(source, 1)
    port = free_port()
    with subprocess.Popen(
        command("mirror", source, target, "--follow", "--interval", 0.05, "--metrics-port", port)
    ) as mirror:
        try:
            wait_until(lag, "the metric")
            shutil.move(tmp_path / "source", tmp_path / "away")
            wait_until(lambda: lag() > 1, "the lag to grow")
            shutil.move(tmp_path / "away", tmp_path / "source")
            wait_until(lambda: lag() < 1, "the mirror to catch up")
        finally:
            mirror.terminate()
