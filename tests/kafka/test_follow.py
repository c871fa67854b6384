"""Following a topic of librdkafka's mock cluster."""

import json
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import kvexport
from kvexport.cli import main
from kvexport.errors import ConflictError, NotFoundError, OptionError
from kvexport.kafka import topic as reading
from kvexport.kafka.follower import Follower, FollowOptions
from kvexport.kafka.settings import read_settings
from kvexport.kafka.topic import FollowError
from kvexport.streams import stream as streaming
from tests.support.kafka import Kafka
from tests.support.redis import HOST, RedisServer, free_port, wait_until
from tests.support.stores import quick_on_lmdb

BRISK = {"fetch.wait.max.ms": "10", "fetch.error.backoff.ms": "10", "reconnect.backoff.max.ms": "100"}


@pytest.fixture(scope="module")
def kafka():
    return Kafka()


@pytest.fixture
def topic(kafka):
    return kafka.topic()


def export(store, run="a", step=0, more=()):
    with store.writer("m", run=run, step=step) as writer:
        for name in ("user", *more):
            writer.add_rows(name, [-1], np.zeros((1, 2), np.float32))
        writer.add_rows("hashed", np.uint64([1]), np.zeros((1, 2), np.float16))
        writer.add_rows("word", ["old"], np.zeros((1, 2), np.float32))
        writer.add("matrix", np.zeros((3, 2), np.float32))
        writer.add("counts", np.zeros(2, np.int64))


def upsert(key, value=1, table="user", **fields):
    return {"run": "a", "step": 1, "upserts": [{"table": table, "keys": [key], "vectors": [[value, 0]]}], **fields}


def rows(store, table="user", version="live"):
    scanned = store.snapshot("m", version).scan(table)
    found = {key: row[0] for keys, vectors in scanned for key, row in zip(keys.tolist(), vectors.tolist(), strict=True)}
    return {key: value for key, value in found.items() if key != -1}


def follower_of(store, url, model="m", **options):
    return Follower(url, partial(store.stream, model, interval=0.05), FollowOptions(settings=BRISK, **options))


def catch_up(store, topic, **options):
    reports = []
    follower_of(store, topic.url, until_end=True, **options).follow(reports.append)
    return reports[-1]


@contextmanager
def following(store, url):
    follower, reports = follower_of(store, url, report_every=0.05), []
    with ThreadPoolExecutor() as pool:
        running = pool.submit(follower.follow, reports.append)
        try:
            wait_until(lambda: reports or running.done(), "a report")
            yield running, reports
        finally:
            follower.stop()


def test_a_message_carries_upserts_deletes_and_tensors_exactly(lmdb, topic):
    export(lmdb)
    message = {
        "run": "a",
        "step": 7,
        "ids": None,
        "deletes": [{"table": "word", "keys": ["old"]}],
        "tensors": [{"name": "counts", "values": [2**62 + 1, -1]}, {"name": "matrix", "values": [1, 2, 3, 4, 5, 6]}],
        "upserts": [
            {"table": "user", "keys": [2**53 + 1, str(-(2**63))], "vectors": [[0.1, 0], [2, 0]]},
            {"table": "user", "keys": [], "vectors": []},
            {"table": "hashed", "keys": [2**64 - 1], "vectors": [[0.5, 0]]},
            {"table": "word", "keys": ["né", "7"], "vectors": [[3, 0], [4, 0]]},
        ],
    }
    topic.send(message, json.dumps(upsert(2, 9, "matrix", step=7)).encode("utf-8-sig"), partition=3)
    status = catch_up(lmdb, topic)
    assert (status.messages, status.skipped, status.lag, status.offsets) == (2, 0, 0, {f"kafka:{topic.name}/3": 2})
    assert rows(lmdb) == {2**53 + 1: float(np.float32(0.1)), -(2**63): 2}
    assert rows(lmdb, "hashed") == {1: 0, 2**64 - 1: 0.5}
    assert lmdb.snapshot("m").lookup("word", ["né", "7", "old"]).found.tolist() == [True, True, False]
    assert lmdb.snapshot("m").tensor("counts").tolist() == [2**62 + 1, -1]
    assert lmdb.snapshot("m").tensor("matrix").tolist() == [[1, 2], [3, 4], [9, 0]]
    assert catch_up(lmdb, topic).messages == 0


BAD = [
    (None, "no value"),
    (b"\xff\x00", "malformed"),
    (upsert(5, colour=1), "unknown field `colour`"),
    ({"run": "a"}, "missing required field `step`"),
    (upsert(5, step=-1), ">= 0"),
    (upsert(5, table="users"), "users"),
    (upsert(5.0), "got `float`"),
    (upsert(2**63), "out of range"),
    (upsert(5, table="word"), "not a string"),
    (upsert(3, table="matrix"), "no row 3"),
    (upsert(5, float("nan")), "malformed"),
    (upsert(5, None), "got `null`"),
    (upsert(5, True), "got `bool`"),
    (upsert(5, 1e39), "does not fit"),
    (upsert(5, 10**400), "does not fit"),
    (upsert(5, 1e5, "hashed"), "does not fit"),
    (upsert(5, upserts=[{"table": "user", "keys": [5], "vectors": [[1]]}]), "width 2, not 1"),
    (upsert(5, upserts=[{"table": "user", "keys": [5, 6], "vectors": [[1, 2]]}]), "2 keys"),
    (upsert(5, tensors=[{"name": "counts", "values": [1]}]), "2 values, not 1"),
    (upsert(5, tensors=[{"name": "counts", "values": [1, 0.5]}]), "does not fit"),
    (upsert(5, tensors=[{"name": "bias", "values": [1]}]), "bias"),
    (upsert(5, table="users", deletes=[{"table": "user", "keys": [1]}]), "users"),
]


def test_bad_messages_are_skipped_whole_when_asked(lmdb, topic, caplog):
    export(lmdb)
    topic.send(upsert(1), *(message for message, _ in BAD), upsert(2))
    assert catch_up(lmdb, topic, skip_bad=True).skipped == len(BAD)
    assert rows(lmdb) == {1: 1, 2: 1}
    for offset, ((_, reason), warning) in enumerate(zip(BAD, caplog.messages, strict=True), 1):
        assert f"offset {offset} of" in warning and reason in warning


@pytest.mark.parametrize("bad", [b"{", upsert(5, table="users")])
def test_a_bad_message_stops_it_with_all_before_published(lmdb, topic, bad):
    export(lmdb)
    topic.send(upsert(1), bad, upsert(2))
    for _ in range(2):
        with pytest.raises(FollowError, match=f"offset 1 of kafka:{topic.name}/0 is bad"):
            catch_up(lmdb, topic)
        assert rows(lmdb) == {1: 1}


def test_a_message_that_fails_only_at_the_commit_is_named_too(lmdb, topic, tmp_path):
    np.savez(tmp_path / "m.npz", user=np.zeros((3, 2), np.float32))
    (tmp_path / "ids.txt").write_text("ann\nbob\ncy\n")
    lmdb.export(tmp_path / "m.npz", model="m", run="a", keys={"user": str(tmp_path / "ids.txt")}, dtype="float16")
    named = upsert("di", 3, ids=[{"table": "user", "keys": ["di"], "rows": [2]}])
    topic.send(upsert("ann"), upsert("bob", 1e6), named)
    with pytest.raises(FollowError, match="offset 1 of"):
        catch_up(lmdb, topic)
    assert lmdb.snapshot("m").lookup("user", ["ann", "di"]).vectors[:, 0].tolist() == [1, 0]
    assert catch_up(lmdb, topic, skip_bad=True).skipped == 1
    assert lmdb.snapshot("m").lookup("user", ["ann", "di"]).vectors[:, 0].tolist() == [1, 3]


def test_a_new_run_fences_it_and_no_message_lands_in_the_wrong_run(lmdb, topic):
    export(lmdb)
    with following(lmdb, topic.url) as (running, _):
        export(lmdb, run="b")
        topic.send(upsert(1))
        with pytest.raises(ConflictError, match="the run 'b'"):
            running.result(60)
    topic.send(upsert(2, run="b"), upsert(3, run="c"))
    with pytest.raises(FollowError, match=r"offset 0 .* run 'a'"):
        catch_up(lmdb, topic, skip_bad=True)
    with pytest.raises(FollowError, match=r"offset 2 .* run 'c'"):
        catch_up(lmdb, topic, skip_runs=["a"])
    assert rows(lmdb) == {2: 1}


def test_an_export_without_a_run_is_followed_under_the_given_one(lmdb, topic):
    export(lmdb, run=None)
    topic.send(upsert(1))
    with pytest.raises(FollowError, match="follow with --run"):
        catch_up(lmdb, topic)
    catch_up(lmdb, topic, run="a")
    assert rows(lmdb) == {1: 1}


def test_a_table_of_a_later_export_of_the_run_is_known(lmdb, topic):
    export(lmdb)
    with following(lmdb, topic.url) as (running, _):
        export(lmdb, step=1, more=["item"])
        topic.send(upsert(1, table="item", step=2))
        wait_until(lambda: running.done() or rows(lmdb, "item"), "the row")
    running.result()
    assert rows(lmdb, "item") == {1: 1}


def test_a_second_follower_of_a_topic_is_refused(lmdb, topic):
    export(lmdb)
    with following(lmdb, topic.url) as (running, _):
        with lmdb.stream("m") as other, other.together({f"kafka:{topic.name}/0": 5}):
            pass
        topic.send(upsert(1))
        with pytest.raises(ConflictError, match="another process"):
            running.result(60)
    assert rows(lmdb) == {}


def test_expired_offsets_are_an_error(lmdb, topic):
    export(lmdb)
    for key in range(8):  # The mock keeps 5 MB of a partition.
        topic.send(json.dumps(upsert(key)) + " " * 900_000)
    with pytest.raises(FollowError, match="does not have offset 0"):
        catch_up(lmdb, topic)
    assert rows(lmdb) == {}
    assert catch_up(lmdb, topic, skip_lost=True).lag == 0
    assert 7 in rows(lmdb) and 0 not in rows(lmdb)


@pytest.mark.parametrize(("partition", "reason"), [(0, "does not have offset 9"), (4, "no such partition")])
def test_offsets_beyond_the_topic_are_an_error(lmdb, topic, partition, reason):
    export(lmdb)
    with lmdb.stream("m") as stream, stream.together({f"kafka:{topic.name}/{partition}": 9}):
        pass
    topic.send(upsert(1))
    with pytest.raises(FollowError, match=reason):
        catch_up(lmdb, topic)
    catch_up(lmdb, topic, skip_lost=True)
    assert rows(lmdb) == {1: 1}


def consumer_that(change, monkeypatch):
    """The mock neither compacts nor, from Python, fails on request. So `change` is given what a poll returns."""

    class Changed(reading.Consumer):
        def poll(self, *arguments):
            return change(super().poll(*arguments))

    monkeypatch.setattr(reading, "Consumer", Changed)


@pytest.mark.parametrize(
    ("code", "passes"),
    [("UNKNOWN", True), ("INVALID_MSG", True), ("_BAD_MSG", False), ("TOPIC_AUTHORIZATION_FAILED", False)],
)
def test_an_error_that_the_client_tries_again_does_not_end_it(lmdb, topic, monkeypatch, code, passes):
    error = reading.KafkaError(getattr(reading.KafkaError, code))
    errors = [SimpleNamespace(error=lambda: error, partition=lambda: 0, offset=lambda: 0)]
    consumer_that(
        lambda message: errors.pop() if errors and (not message or message.partition() == 3) else message, monkeypatch
    )
    export(lmdb)
    topic.send(upsert(1))
    with following(lmdb, topic.url) as (running, _):
        wait_until(lambda: running.done() or (not errors and rows(lmdb) == {1: 1}), "the error and the message")
    assert isinstance(running.exception(), FollowError) != passes


@pytest.mark.parametrize(
    ("key", "policy", "refusal"),
    [
        (None, "compact", None),
        ("k", "delete", None),
        ("k", "compact,delete", "is compacted"),
        ("k", None, "does not tell"),
    ],
)
def test_a_gap_that_compaction_may_have_left_is_refused(lmdb, topic, monkeypatch, key, policy, refusal):
    consumer_that(
        lambda message: None if message and not message.error() and message.offset() == 1 else message, monkeypatch
    )
    monkeypatch.setattr(reading, "CONFIG_SECONDS", 1)
    if policy:
        monkeypatch.setattr(reading.Topic, "_cleanup_policy", lambda _: policy)
    export(lmdb)
    topic.send(*map(upsert, range(3)), key=key)
    if refusal:
        with pytest.raises(FollowError, match=f"from offset 1 to 1.*{refusal}"):
            catch_up(lmdb, topic)
        assert rows(lmdb) == {0: 1}
    catch_up(lmdb, topic, skip_lost=bool(refusal))
    assert rows(lmdb) == {0: 1, 2: 1}


def test_a_tombstone_is_a_bad_message(lmdb, topic):
    export(lmdb)
    topic.send(None, upsert(1), key="1")
    with pytest.raises(FollowError, match="tombstone"):
        catch_up(lmdb, topic)
    assert catch_up(lmdb, topic, skip_bad=True).skipped == 1


def test_a_new_partition_is_picked_up(lmdb, topic, monkeypatch):
    hidden = {3}

    class Growing(reading.Consumer):
        """The mock cannot add a partition, so one is left out of its answers at first."""

        def list_topics(self, *arguments, **keywords):
            metadata = super().list_topics(*arguments, **keywords)
            for partition in set(hidden):
                del metadata.topics[topic.name].partitions[partition]
            return metadata

    monkeypatch.setattr(reading, "Consumer", Growing)
    export(lmdb)
    topic.send(upsert(3), partition=3)
    topic.send(upsert(0))
    with following(lmdb, topic.url):
        wait_until(lambda: rows(lmdb) == {0: 1}, "the first partition")
        hidden.clear()
        wait_until(lambda: rows(lmdb) == {0: 1, 3: 1}, "the new partition")


@contextmanager
def relay(port, kafka):
    """The broker on another port, which it also gives as its own. Leaving cuts every connection."""
    theirs, ours = (HOST.encode() + number.to_bytes(4, "big") for number in (kafka.port, port))
    sockets = []

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                target.sendall(data.replace(theirs, ours))

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((HOST, kafka.port)) as broker:
                sockets.extend((broker, self.request))
                threading.Thread(target=copy, args=(broker, self.request), daemon=True).start()
                copy(self.request, broker)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server((HOST, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield
        server.shutdown()
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.heavy
def test_an_outage_of_the_broker_is_ridden_out(lmdb, kafka, topic, caplog):
    export(lmdb)
    port = free_port()
    topic.send(upsert(1))
    with following(lmdb, f"kafka://{HOST}:{port}/{topic.name}") as (_, reports):
        with relay(port, kafka):
            wait_until(lambda: reports[-1].lag == 0, "the first message")
        topic.send(upsert(2))
        wait_until(lambda: reports[-1].lag is None, "an unknown lag")
        assert rows(lmdb) == {1: 1} and "waiting for Kafka" in caplog.text
        with relay(port, kafka):
            wait_until(lambda: rows(lmdb) == {1: 1, 2: 1}, "the second message")


@pytest.mark.parametrize("buffer", [0, streaming.MAX_BUFFER_BYTES])
def test_an_outage_of_the_store_is_ridden_out(topic, caplog, monkeypatch, buffer):
    monkeypatch.setattr(streaming, "MAX_BUFFER_BYTES", buffer)
    with RedisServer(persistent=True) as redis, kvexport.open_store(redis.url, timeout=3) as store:
        export(store)
        with following(store, topic.url) as (running, reports):
            with redis.killed():
                topic.send(*map(upsert, range(3)))
                wait_until(lambda: "waiting for the store" in caplog.text, "a warning")
            wait_until(lambda: running.done() or sum(reports[-1].offsets.values()) == 3, "the messages")
        running.result()
        assert rows(store) == {0: 1, 1: 1, 2: 1}


@contextmanager
def command(topic, store_url, *flags):
    words = ["follow", topic.url, "--model", "m", "--store", store_url, "--json", "--report-every", "0.05", *flags]
    with subprocess.Popen([sys.executable, "-m", "kvexport", *words], stdout=subprocess.PIPE) as process:
        try:
            yield process, map(json.loads, process.stdout)
        finally:
            process.kill()


@quick_on_lmdb
def test_each_message_counts_once_after_sigkill_and_sigterm_publishes(store, store_url, topic):
    export(store)
    with command(topic, store_url, "--interval", "0.02") as (process, reports):
        sent = 0
        for report in reports:
            topic.send(*map(upsert, range(sent, sent + 20)), partition=sent // 20 % 4)
            sent += 20
            if report["version"] > 3:
                break
    topic.send(upsert(sent))
    with store.stream("m", max_row_drop=1) as stream:
        landed = rows(store)
        assert 0 < len(landed) == sum(stream.positions.values()) <= sent
        stream.delete_rows("user", list(landed))  # A message that counted twice would bring its row back.

    rest = set(range(sent + 1)) - landed.keys()
    with command(topic, store_url, "--interval", "3600") as (process, reports):
        next(report for report in reports if report["messages"] == report["lag"] == len(rest))
        process.send_signal(signal.SIGTERM)
        assert list(reports)[-1]["lag"] == 0 and process.wait() == 0
    assert rows(store).keys() == rest


def test_a_missing_topic_or_model_is_an_error(lmdb, topic):
    export(lmdb)
    with pytest.raises(FollowError, match="no topic"):
        follower_of(lmdb, topic.url + "x").follow(print)
    with pytest.raises(NotFoundError, match="export it first"):
        follower_of(lmdb, topic.url, "other").follow(print)


def test_settings_are_read_however_the_file_was_saved(tmp_path):
    path = tmp_path / "kafka.properties"
    path.write_bytes("\ufeff# Ours\r\n\r\nsasl.password = a=b#é \r\nclient.id=x".encode())
    assert read_settings(path) == {"sasl.password": "a=b#é", "client.id": "x"}
    path.write_text("topic.auto.offset.reset=latest")
    with pytest.raises(OptionError, match=r"line 1: .* cannot be changed"):
        read_settings(path)


@pytest.mark.parametrize(
    ("user", "line", "reason"),
    [
        ("me:hunter2@", "", "kafka://HOST:PORT/TOPIC"),
        ("", "sasl.password hunter2==", "line 1"),
        ("", "sasl.pasword=hunter2", "sasl.pasword"),
        ("", "sasl.password=hunter2\nsecurity.protocol=hunter2", "security.protocol"),
    ],
)
def test_errors_do_not_show_secrets(lmdb_url, kafka, tmp_path, user, line, reason):
    (tmp_path / "settings").write_text(line)
    flags = ["--model", "m", "--store", lmdb_url, "--kafka-config", str(tmp_path / "settings")]
    result = CliRunner().invoke(main, ["follow", f"kafka://{user}{kafka.address}/t", *flags])
    assert result.exit_code == 2 and reason in result.output and "hunter2" not in result.output


def test_a_missing_extra_is_named(lmdb_url, topic, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    for name in ("topic", "follower"):
        monkeypatch.delitem(sys.modules, f"kvexport.kafka.{name}")
    result = CliRunner().invoke(main, ["follow", topic.url, "--model", "m", "--store", lmdb_url])
    assert result.exit_code == 1 and "pip install 'kvexport[kafka]'" in result.output
