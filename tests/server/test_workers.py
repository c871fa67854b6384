"""Several workers, and what their supervisor does when one of them ends, hangs or starts slowly."""

import os
import subprocess

import psutil
import pytest

from tests.server.sample import lookup, scrape
from tests.support.redis import wait_until
from tests.support.server import Server


def started(server, count):
    wait_until(lambda: server.log.count("Version 1 of ranker is live") >= count, f"{count} workers to have started")
    return server.workers()


@pytest.mark.heavy
def test_a_killed_worker_is_logged_and_replaced_and_its_counts_stay(sample_url):
    with Server(sample_url, "--workers", 2, "--cache-mb", 1) as server:
        workers = started(server, 2)
        lookup(server, "user", [7, 8, 9])
        assert scrape(server)["kvexport_keys_total", "ranker", "user"] == 3
        for worker in workers:
            worker.kill()
        started(server, 4)
        assert all(f"Worker {worker.pid} ended with signal 9" in server.log for worker in workers)
        assert scrape(server)["kvexport_keys_total", "ranker", "user"] == 3
        wait_until(lambda: scrape(server)["kvexport_cache_budget_bytes",] == 2 << 20, "only the living to count")


def test_a_worker_that_never_starts_is_killed_with_a_log_line(sample_url, tmp_path):
    hold_up = "import sys, time\nif '--multiprocessing-fork' in sys.argv: time.sleep(600)"
    (tmp_path / "sitecustomize.py").write_text(hold_up)
    command = Server(sample_url, "--port", 0, "--workers", 2, "--worker-timeout", 0.5).command
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("has not answered for 0.5 s (--worker-timeout)" in line for line in process.stderr)
            assert any("starting another" in line for line in process.stderr)
        finally:
            process.terminate()


@pytest.mark.heavy
def test_a_frozen_worker_does_not_hold_up_the_metrics(sample_url):
    with Server(sample_url, "--workers", 2) as server:
        server.http.headers["Connection"] = "close"
        lookup(server, "user", [7])
        workers = started(server, 2)
        wait_until(lambda: scrape(server).get(("kvexport_keys_total", "ranker", "user")), "the count")
        for worker in workers:
            worker.suspend()
            try:
                assert scrape(server)["kvexport_keys_total", "ranker", "user"] == 1
            finally:
                worker.resume()


def test_workers_map_no_file_that_a_full_disk_could_fail(sample_url):
    """A write to such a mapping is a SIGBUS when /dev/shm, or any other file system, has no room for the page."""
    with Server(sample_url, "--workers", 2) as server:
        lookup(server, "user", [7])
        for worker in started(server, 2):
            shared = [mapped.path for mapped in worker.memory_maps(grouped=False) if mapped.perms == "rw-s"]
            assert not [path for path in shared if path.startswith("/")]


def test_workers_end_with_a_killed_supervisor(lmdb_url):
    def ended(worker):
        return not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

    with Server(lmdb_url, "--workers", 2) as server:
        wait_until(lambda: len(server.workers()) == 2, "both workers")
        workers = server.workers()
        server.process.kill()
        wait_until(lambda: all(map(ended, workers)), "the workers to end")
