"""Exporters are killed at random moments while a server answers lookups. KVEXPORT_TEST_KILLS sets how many."""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest

import kvexport
from tests.support.server import PATIENT, Server
from tests.support.stores import objects
from tests.support.tables import checkpoint

KILLS = int(os.environ.get("KVEXPORT_TEST_KILLS", 5))
KEYS = np.random.default_rng(0).permutation(20_000)


def rows(version, keys, sign):
    """A tenth of the rows say which version they are of, so that a delta is a real one. All say their key."""
    return np.float32(sign) * np.stack([np.where(keys % 10 == 0, version, 0), keys] * 8, axis=1).astype(np.float32)


def export_next(store, directory, **options):
    version = (store.history("m").live if store.models() else 0) + 1
    source = checkpoint(directory, {"a": (KEYS, rows(version, KEYS, 1)), "b": (KEYS, rows(version, KEYS, -1))})
    assert store.export(source, "m", **options).version == version


def look_up_until(stopped, url, versions):
    rng = np.random.default_rng(threading.get_native_id())
    with httpx.Client(base_url=url, headers={"Accept": "application/msgpack"}, trust_env=False, timeout=None) as http:
        while not stopped.wait(0.002):
            keys = rng.choice(KEYS, 100)
            reply = http.post("/v1/models/m/lookup", json={"tables": {name: {"keys": keys.tolist()} for name in "ab"}})
            assert reply.status_code == 200, reply.content
            body = msgpack.unpackb(reply.content)
            for name, sign in (("a", 1), ("b", -1)):
                assert body["tables"][name]["found"] == b"\1" * 100
                assert body["tables"][name]["vectors"] == rows(body["version"], keys, sign).tobytes()
            versions.append(body["version"])


@pytest.mark.timeout(300 + 60 * KILLS)  # Only to end a hang.
@pytest.mark.heavy
def test_no_reply_is_wrong_mixed_or_failed(store_url, tmp_path):
    moments, stopped, seen = random.Random(0), threading.Event(), []
    exporter = [sys.executable, "-m", "tests.lifecycle.test_kills", store_url]
    with kvexport.open_store(store_url) as store:
        export_next(store, tmp_path)
        with Server(store_url, "--workers", 2, *PATIENT) as server, ThreadPoolExecutor(2) as clients:
            loads = [clients.submit(look_up_until, stopped, server.url, seen) for _ in range(2)]

            def wait_until_live_is_served():
                live = store.history("m").live
                while live not in seen and not any(load.done() for load in loads):
                    time.sleep(0.02)

            try:
                wait_until_live_is_served()
                for _ in range(KILLS):
                    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
                    with subprocess.Popen(exporter, stdout=subprocess.PIPE, env=environment) as process:
                        process.stdout.readline()
                        time.sleep(moments.uniform(0, 0.4))
                        assert process.poll() is None
                        process.kill()
                wait_until_live_is_served()
            finally:
                stopped.set()
            for load in loads:
                load.result()
        print(f"{KILLS} kills, {len(seen)} replies from {len(set(seen))} versions")
        assert len(set(seen)) > 1
        export_next(store, tmp_path, keep=1)
        assert store.verify("m").ok
    assert objects(store_url) == {"manifest": 1, "segment": 1}


if __name__ == "__main__":
    with kvexport.open_store(sys.argv[1]) as opened:
        scratch = Path(tempfile.mkdtemp())
        for turn in itertools.count(os.getpid()):
            export_next(opened, scratch, delta=turn % 3 > 0, keep=1)
            print(flush=True)
