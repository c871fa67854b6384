"""A process that streams, compacts, exports, erases and rolls back is killed at random moments, beside a server."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import kvexport
from kvexport.streams import catch_up, upkeep
from tests.support.server import PATIENT, Server
from tests.support.streams import NEVER, rows

KILLS = int(os.environ.get("KVEXPORT_TEST_KILLS", 2))
KEYS = np.arange(60)
TOUCHED = 20  # Step n writes the key n % TOUCHED. Only other keys are erased.


def values_at(step):
    """Each row holds the last step that wrote it."""
    return np.where(KEYS < TOUCHED, np.maximum(0, step - (step - KEYS) % TOUCHED), 0)


def export(store, step):
    with store.writer("m", run="run7", step=step) as full:
        for name in "ab":
            full.add_rows(name, KEYS, rows(*values_at(step)))


def train(store):
    """It goes on from the live version, as a trainer would from its checkpoint."""
    store.resume("m")
    step = int(store.snapshot("m").lookup("a", KEYS).vectors.max())
    assert store._model("m").catalog().head().step == step
    with store.stream("m", "run7", interval=NEVER, keep=6) as stream:
        while step := step + 1:
            with stream.together({"steps": step}):
                for name in "ab":
                    stream.add_rows(name, [step % TOUCHED], rows(step), step=step)
            stream.flush()
            print(flush=True)
            if step % 5 == 0:
                export(store, step - 2)
            if step % 7 == 0:
                store.erase("m", "b", [TOUCHED + step // 7 % (len(KEYS) - TOUCHED)])
            if step % 4 == 0:
                store.rollback("m", to_step=step)
                store.resume("m")


def look_up_until(stopped, url, steps):
    request, was_found = {"tables": {name: {"keys": KEYS.tolist()} for name in "ab"}}, np.ones(len(KEYS), bool)
    with httpx.Client(base_url=url, trust_env=False, timeout=None) as http:
        while not stopped.wait(0.01):
            reply = http.post("/v1/models/m/lookup", json=request)
            assert reply.status_code == 200, reply.content
            a, b = (reply.json()["tables"][name] for name in "ab")
            step, found = int(np.max(a["vectors"])), np.array(b["found"])
            assert a["vectors"] == b["vectors"] == rows(*values_at(step)).tolist()
            assert all(a["found"]) and all(found[:TOUCHED])
            assert not any(found & ~was_found), "an erased key came back"
            assert step >= max(steps, default=0), "a step was lost"
            was_found = found
            steps.append(step)


@pytest.mark.timeout(300 + 60 * KILLS)  # Only to end a hang.
@pytest.mark.heavy
def test_no_step_is_lost_mixed_or_counted_twice(store, store_url, tmp_path):
    moments, stopped, seen = random.Random(store_url[:3]), threading.Event(), []
    trainer = [sys.executable, "-m", "tests.lifecycle.test_streamed_kills", store_url]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    export(store, 0)
    with Server(store_url, *PATIENT) as server, ThreadPoolExecutor(1) as client:
        load = client.submit(look_up_until, stopped, server.url, seen)
        try:
            for _ in range(KILLS):
                with subprocess.Popen(trainer, stdout=subprocess.PIPE, env=environment) as process:
                    for _ in range(moments.randint(4, 8)):
                        process.stdout.readline()
                    time.sleep(moments.uniform(0, 0.1))
                    assert process.poll() is None
                    process.kill()
            with store.stream("m") as stream:
                last = stream.positions["steps"]
            while last not in seen and not load.done():
                time.sleep(0.02)
        finally:
            stopped.set()
        load.result()
    assert max(seen) == last >= KILLS
    store.prune("m", keep=3)
    history = store.history("m")
    assert not history.exports_in_progress
    assert all(store.verify("m", info.version).ok for info in history.versions)


if __name__ == "__main__":
    upkeep.COMPACT_BATCHES, catch_up.LAST_ROUND_BYTES = 2, 0
    with kvexport.open_store(sys.argv[1]) as opened:
        train(opened)
