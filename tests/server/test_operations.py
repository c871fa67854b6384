"""Versions that change, stores that fail, and servers that are stopped."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import kvexport
from tests.server.load import all_at_once, check_swaps_under_load, checked_lookup, publish, raw_request
from tests.server.sample import LOOKUP, failure, lookup, scrape
from tests.support.redis import RedisServer, wait_until
from tests.support.server import Server
from tests.support.tables import write_table

USER_7 = {"tables": {"user": {"keys": [7]}}}


@pytest.fixture
def redis():
    with RedisServer() as redis, kvexport.open_store(redis.url) as store:
        publish(store, 1)
        yield redis


def serves(server, version):
    wait_until(lambda: lookup(server, "user", [7]).json().get("version") == version, f"version {version}")


@pytest.mark.heavy
def test_new_versions_under_load(store_url):
    check_swaps_under_load(store_url, 3, 1.2)


def test_a_model_from_before_its_first_export_to_its_deletion(lmdb_url):
    with Server(lmdb_url) as server, kvexport.open_store(lmdb_url) as store:
        assert server.http.get("/v1/models").json() == {"models": []}
        assert failure(lookup(server, "user", [7])) == (404, "model_not_found")
        assert not Path(lmdb_url.removeprefix("lmdb://")).exists()
        publish(store, 1, stage=True)
        assert failure(server.http.get("/readyz")) == (503, "not_ready")
        assert server.http.get("/v1/models/ranker").json()["version"] is None
        assert checked_lookup(server.http, random, version=1) == 1
        publish(store, 2)
        wait_until(lambda: server.http.get("/readyz").is_success, "readiness")
        store.promote("ranker", 1)
        serves(server, 1)
        store.delete("ranker")
        wait_until(lambda: lookup(server, "user", [7]).status_code == 404, "the model to go")


@pytest.mark.parametrize("backend", ["lmdb", "redis"])
def test_a_store_that_lost_its_catalog_is_an_outage(backend, lmdb_url, redis):
    with kvexport.open_store(lmdb_url) as store:
        publish(store, 1)
    with Server(lmdb_url if backend == "lmdb" else redis.url, "--cache-mb", 8) as server:
        serves(server, 1)
        shutil.rmtree(lmdb_url.removeprefix("lmdb://"))
        redis.client().flushall()
        time.sleep(1)
        assert failure(lookup(server, "user", [7])) == (503, "store_unavailable")
        assert failure(server.http.get("/readyz")) == (503, "not_ready")


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_an_outage_gives_503_and_passes_by_itself(outage):
    with RedisServer("--appendfsync", "always", persistent=True) as redis, kvexport.open_store(redis.url) as store:
        publish(store, 1)
        with Server(redis.url, "--store-timeout", 0.5, "--queue-timeout", 0.5) as server:
            serves(server, 1)
            with getattr(redis, outage)():
                assert {status for status, _ in all_at_once(server, [USER_7] * 200)} == {503}
                assert failure(lookup(server, "user", [7])) == (503, "store_unavailable")
                assert server.http.get("/healthz").status_code == 200
                assert failure(server.http.get("/readyz")) == (503, "not_ready")
                assert scrape(server)["kvexport_store_errors_total",] > 0
            serves(server, 1)
            wait_until(lambda: server.http.get("/readyz").is_success, "readiness")
        assert "The store failed" in server.log and "Traceback" not in server.log


def test_it_starts_before_redis_does():
    with RedisServer() as redis, kvexport.open_store(redis.url) as store:
        redis.kill()
        with Server(redis.url) as server:
            assert failure(server.http.get("/v1/models")) == (503, "store_unavailable")
            redis.start()
            publish(store, 1)
            serves(server, 1)


def test_a_thousand_connections_share_a_few_to_redis(redis):
    with Server(redis.url, "--queue-timeout", 60) as server:
        replies = all_at_once(server, [{"tables": {"user": {"keys": [number % 500]}}} for number in range(1000)])
        assert [reply["tables"]["user"]["vectors"][0][2] for _, reply in replies] == [*range(500)] * 2
        assert redis.client().info("clients")["connected_clients"] < 40


@pytest.mark.parametrize("flags", [("--max-queue", 4, "--queue-timeout", 60), ("--queue-timeout", 0.1)])
def test_a_slow_store_sheds_load_and_stalls_nothing_else(redis, flags):
    alone = {"tables": {"user": {"keys": [7] * 512}}}  # It fills a batch, so it takes a thread of its own.
    with Server(redis.url, "--store-timeout", 60, *flags) as server, ThreadPoolExecutor(1) as pool:
        serves(server, 1)
        with redis.frozen():
            pending = pool.submit(all_at_once, server, [alone] * 40)
            wait_until(lambda: scrape(server)["kvexport_shed_requests_total",] >= 20, "requests to be refused")
            assert server.http.get("/healthz").status_code == 200
            assert not pending.done()
        assert {reply.get("code", status) for status, reply in pending.result()} == {200, "overloaded"}


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_requests_finish(redis, workers):
    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with Server(redis.url, "--store-timeout", 60, "--workers", workers) as server:
        serves(server, 1)
        with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
            with redis.frozen():
                connection.sendall(raw_request(USER_7, "Expect: 100-continue"))
                assert b"100 Continue" in connection.recv(100)  # The request has reached the application.
                server.process.terminate()
                wait_until(refused, "the port to close")
                assert server.process.poll() is None
            assert b'"found":[true]' in connection.makefile("rb").read()
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log


def test_a_request_that_outlasts_the_drain_gets_503(redis):
    with (
        Server(redis.url, "--store-timeout", 60, "--drain-timeout", 1) as server,
        redis.frozen(),
        socket.create_connection(("127.0.0.1", server.port), 60) as connection,
    ):
        connection.sendall(raw_request(USER_7, "Expect: 100-continue"))
        assert b"100 Continue" in connection.recv(100)
        assert server.stop(30) == 0
        assert b"shutting_down" in connection.makefile("rb").read()


def test_a_staged_version_is_in_memory_before_it_is_promoted(lmdb_url):
    with kvexport.open_store(lmdb_url) as store, Server(lmdb_url, "--cache-mb", 8) as server:
        publish(store, 1)
        serves(server, 1)
        with kvexport.open_store(lmdb_url, cache_mb=8) as cached:
            assert cached.snapshot("ranker").preload(60)
            one_version = cached.cache_stats().nbytes
        publish(store, 2, stage=True)
        wait_until(lambda: scrape(server)["kvexport_cache_bytes",] == 2 * one_version > 0, "both to be held")
        serves(server, 1)
        store.promote("ranker", 2)
        serves(server, 2)
        wait_until(lambda: scrape(server)["kvexport_cache_bytes",] == one_version, "the first to be let go")


@pytest.mark.heavy
@pytest.mark.parametrize("ending", ["loaded", "out of time", "rolled back"])
def test_warm_up_holds_a_later_version_back_while_it_loads(lmdb_url, tmp_path, ending):
    def answer():
        reply = lookup(server, "user", [7]).json()
        assert reply["tables"]["user"]["vectors"] == [[reply["version"]] * 64]
        return reply["version"]

    def export(version):
        write_table(store, np.arange(5000), np.full((5000, 64), version, np.float32), "ranker", "user")

    gate = tmp_path / "gate"  # While it exists, nothing is loaded.
    gated = f"""
import os, runpy, sys, time
from kvexport.memory.held import HeldLayer
def gated(*arguments, load=HeldLayer.load):
    while os.path.exists({str(gate)!r}): time.sleep(0.02)
    load(*arguments)
HeldLayer.load, sys.argv = gated, sys.argv[3:]
runpy.run_module("kvexport", run_name="__main__")
"""
    flags = "--cache-mb", 8, "--warm-up", 1 if ending == "out of time" else 600
    with kvexport.open_store(lmdb_url) as store:
        export(1)
        export(2)
        with Server(lmdb_url, *flags, prefix=[sys.executable, "-c", gated]) as server:
            wait_until(lambda: scrape(server)["kvexport_cache_bytes",] > 1 << 20, "the table to be loaded")
            gate.touch()
            export(3)
            if ending != "out of time":
                time.sleep(1.5)  # Without --warm-up, version 3 would answer by now.
                assert answer() == 2
            if ending == "loaded":
                gate.unlink()
            elif ending == "rolled back":
                store.promote("ranker", 1)
            wait_until(lambda: answer() == (1 if ending == "rolled back" else 3), "the swap")


def test_metrics_add_up_over_workers(lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        publish(store, 1)
        publish(store, 2)
    with Server(lmdb_url, "--workers", 2, "--cache-mb", 1) as server:
        server.http.headers["Connection"] = "close"
        server.http.get("/healthz")  # Ends the connection that was kept alive.
        wait_until(lambda: server.log.count("Version 2 of ranker is live") == 2, "both workers")
        for worker in server.workers():
            worker.suspend()  # So that the other one must answer.
            try:
                for _ in range(5):
                    lookup(server, "user", [1, 2, -1])
            finally:
                worker.resume()
        lookup(server, "item", [-1], missing="error")
        lookup(server, "invented", [1])
        server.http.post("/v1/models/invented/lookup", json=USER_7)
        server.http.get("/invented")
        samples, route = scrape(server), "/v1/models/{model}/lookup"
        assert samples["kvexport_requests_total", route, "200"] == 10
        assert samples["kvexport_request_seconds_count", route] == 13
        assert samples["kvexport_keys_total", "ranker", "user"] == 30
        assert samples["kvexport_missing_keys_total", "ranker", "user"] == 10
        assert samples["kvexport_missing_keys_total", "ranker", "item"] == 1
        assert samples["kvexport_label_missing_keys_total", "live", "ranker", "user"] == 10
        assert samples["kvexport_live_version", "ranker"] == 2
        assert 0 < samples["kvexport_live_version_age_seconds", "ranker"] < 300
        assert "invented" not in str(samples)
        wait_until(lambda: scrape(server)["kvexport_cache_hits_total",] >= 30, "both caches to be counted")
        assert scrape(server)["kvexport_cache_budget_bytes",] == 2 << 20


def test_metrics_tell_the_live_step_a_hold_and_a_canary(lmdb_url):
    def held():
        return scrape(server)["kvexport_model_held", "ranker"]

    with kvexport.open_store(lmdb_url) as store, Server(lmdb_url) as server:
        publish(store, 1, step=10)
        publish(store, 2, step=20, stage=True, label="canary")
        for version in ("canary", 1, "2", "invented"):
            server.http.post(LOOKUP, json={"version": version, "tables": {"user": {"keys": [7, -1]}}})
        samples = scrape(server)
        by_label = {key[1]: count for key, count in samples.items() if key[0] == "kvexport_label_keys_total"}
        assert by_label == {"canary": 2, "(number)": 4}
        assert (samples["kvexport_keys_total", "ranker", "user"], held()) == (6, 0)
        assert samples["kvexport_live_step", "ranker"] == 10
        with store.writer("ranker") as writer:
            for table in ("user", "item"):
                writer.add_rows(table, np.arange(500), np.full((500, 4), np.nan, np.float32))
        wait_until(held, "the failed check to show")
        store.promote("ranker", 3)
        wait_until(lambda: not held(), "the promotion to show")
        store.rollback("ranker", hold=True)
        wait_until(held, "the hold to show")
        assert not any(version.held for version in store.history("ranker").versions)


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["lmdb", "rocksdb"])
def test_it_serves_from_a_volume_that_it_cannot_write(scheme, tmp_path):
    url = f"{scheme}://{tmp_path}/store"
    with kvexport.open_store(url) as store:
        publish(store, 1)
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    # As root, become nobody. It keeps only the right to read, since Python and the checkout may be root's alone.
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading] if os.geteuid() == 0 else []
    try:
        assert subprocess.run([*nobody, "touch", tmp_path / "store/probe"], capture_output=True).returncode != 0
        with Server(url, "--workers", 2, prefix=nobody) as server:
            assert psutil.Process(server.pid).uids().effective != 0
            assert checked_lookup(server.http, random) == 1
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


@pytest.mark.heavy
def test_descriptors_and_memory_stay_flat_over_200_swaps(store_url):
    def swap(versions):
        for version in versions:
            publish(store, version, keep=3)
            assert checked_lookup(server.http, random, version=version) == version
        serves(server, version)

    def usage():
        return np.array([process.num_fds(), len(process.memory_maps()), process.memory_info().rss])

    with Server(store_url) as server, kvexport.open_store(store_url) as store:
        process = psutil.Process(server.pid)
        swap(range(1, 21))
        allowed = usage() + np.array([8, 8, 12 << 20])  # Redis connections open as they are needed.
        swap(range(21, 221))
        wait_until(lambda: (usage() <= allowed).all(), "the pruned versions to be let go")
