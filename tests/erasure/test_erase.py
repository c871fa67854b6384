"""Erased keys leave every version and the store's bytes, and nothing brings them back."""

import json
from hashlib import blake2b
from unittest import mock

import msgpack
import numpy as np
import pytest
from click.testing import CliRunner
from xxhash import xxh3_128_digest

import kvexport
from kvexport.backends.connect import open_backend
from kvexport.cli import main
from kvexport.erasure import record
from kvexport.format.sums import mix
from tests.erasure.traces import contents, files_bytes, held, without
from tests.support.redis import wait_until
from tests.support.server import Server
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(60)
TEXTS = [f"{key:x}@example.org" for key in KEYS]
OTHER = random_table(30, seed=1)


def write_history(store, keys=KEYS, **options):
    """Key 0 is overwritten, key 1 deleted, and key 2 comes only in a delta. All of it shares segments with `u`."""
    with store.writer("m", **options) as writer:
        writer.add_rows("t", [*keys[:2], *keys[3:]], np.delete(VECTORS, 2, 0))
        writer.add_rows("u", *OTHER)
    with store.writer("m", "live", label="canary") as writer:
        writer.add_rows("t", [keys[0], keys[2], keys[5]], -VECTORS[[0, 2, 5]])
    with store.writer("m", "live") as writer:
        writer.delete_rows("t", [keys[1], keys[6]])


@pytest.mark.parametrize("keys", [KEYS, TEXTS], ids=["integers", "strings"])
def test_keys_leave_every_version_and_the_store(store, store_url, keys):
    write_history(store, keys)
    before, history, traces = contents(store), store.history("m"), [*keys[:3], *VECTORS[:2], -VECTORS[0], -VECTORS[2]]
    assert all(held(store_url, *traces))

    report = store.erase("m", "t", keys[:3])

    assert (report.keys, report.new_keys, report.rewritten) == (3, 3, [1, 2, 3])
    assert not any(held(store_url, *traces))
    assert contents(store) == without(before, *keys[:3])
    assert list(contents(store, "u").values()) == [as_dict(*OTHER)] * 3
    after = store.history("m")
    assert (after.labels, after.exports_in_progress) == (history.labels, 0)
    assert [(v.version, v.created, v.rows) for v in after.versions] == [
        (v.version, v.created, rows) for v, rows in zip(history.versions, (87, 87, 86), strict=True)
    ]
    assert store.rollback("m") == 2
    assert store.snapshot("m").lookup("t", keys[:4]).found.tolist() == [False, False, False, True]
    assert (store.erase("m", "t", keys[:3]).new_keys, store.erased("m")[0].keys) == (0, 3)


def test_a_table_in_several_segments_and_a_table_erased_whole(lmdb, lmdb_url, monkeypatch):
    monkeypatch.setattr("kvexport.writer.shares.SHARE_BYTES", 600)
    write_history(lmdb)
    before = contents(lmdb)
    lmdb.erase("m", "t", KEYS[:3])
    assert contents(lmdb) == without(before, *KEYS[:3])
    lmdb.erase("m", "t", KEYS)
    assert contents(lmdb) == {1: {}, 2: {}, 3: {}}
    assert not any(held(lmdb_url, *KEYS, *VECTORS))
    write_table(lmdb, [KEYS[0], 5], VECTORS[:2], base="live")
    assert contents(lmdb)[4] == as_dict([5], VECTORS[1:2])


@pytest.mark.parametrize("command", ["prune", "erase"])
def test_a_pruned_table_does_not_live_on_beside_an_unchanged_one(store, store_url, command):
    write_history(store)
    with store.writer("m", "live", label="canary", max_row_drop=1, keep=1 if command == "erase" else None) as writer:
        writer.delete_rows("t", KEYS[:40])  # So many that the table is written whole.
    assert held(store_url, KEYS[3], VECTORS[3]) == [True, True]
    if command == "prune":
        store.prune("m", keep=1, keep_full=0)
    else:
        store.delete("m", 1)
        store.erase("m", "t", KEYS[3:4])
    assert held(store_url, KEYS[3], VECTORS[3]) == [False, False]
    assert (contents(store), contents(store, "u")) == ({4: as_dict(KEYS[40:], VECTORS[40:])}, {4: as_dict(*OTHER)})


def test_later_exports_deltas_and_copies_leave_them_out_until_lifted(store, store_url, tmp_path):
    source = checkpoint(tmp_path / "source", {"t": (KEYS, VECTORS)})
    store.export(source, "m")
    store.export(source, "other")
    store.erase("m", "t", KEYS[:2])
    assert store.verify("m", against=source).ok
    store.export(source, "m")
    store.export(source, "m", delta=True)
    store.copy("other", store, as_model="m")
    with store.writer("m", "live") as writer:
        writer.add_rows("t", KEYS[:1], VECTORS[:1])
        writer.delete_rows("t", KEYS[1:2])
    store.delete("other")
    assert list(contents(store).values()) == [as_dict(KEYS[2:], VECTORS[2:])] * 5
    assert not any(held(store_url, *KEYS[:2], *VECTORS[:2]))

    assert store.lift("m", "t", [KEYS[0], KEYS[9]]) == 1
    assert store.is_erased("m", "t", KEYS[:3]).tolist() == [False, True, False]
    assert [count for _, count in store.erased("m")[0].history] == [2, -1]
    store.delete("m")
    store.export(source, "m")
    assert store.snapshot("m").lookup("t", KEYS[:3]).found.tolist() == [True, False, True]


def test_a_key_stays_erased_when_its_table_changes_its_type_of_keys(lmdb):
    write_table(lmdb, [7, -8, 9], VECTORS[:3])
    write_table(lmdb, ["7", "-8", "9", "07"], VECTORS[:4])
    lmdb.erase("m", "t", ["7", "-8"])
    write_table(lmdb, [7, -8, 9], VECTORS[:3])
    lmdb.erase("m", "t", [9])
    assert [set(rows) for rows in contents(lmdb).values()] == [set(), {b"07"}, set()]


@pytest.mark.parametrize("base", [None, "live"])
def test_a_writer_in_progress_publishes_without_them(store, store_url, base):
    write_history(store)
    with store.writer("m", base, allow_changes=True, max_row_drop=1) as writer:
        writer.add_rows("t", KEYS[:8], 2 * VECTORS[:8])
        assert store.erase("m", "t", KEYS[:1]).exports_in_progress == 1
    assert writer.report.live
    assert np.array_equal(store.snapshot("m").lookup("t", KEYS[1:8]).vectors, 2 * VECTORS[1:8])
    assert not any(KEYS[0] in rows for rows in contents(store).values())
    assert not any(held(store_url, KEYS[0], VECTORS[0], 2 * VECTORS[0]))


def test_a_delta_in_progress_on_another_table_does_not_bring_its_base_back(lmdb, lmdb_url):
    write_history(lmdb)
    for ending in ("finish", "abort"):
        key = KEYS[7 + (ending == "abort")]
        writer = lmdb.writer("m", "live")
        writer.add_rows("u", [1], VECTORS[-1:])
        lmdb.erase("m", "t", [key])
        getattr(writer, ending)()
        assert not any(key in rows for rows in contents(lmdb).values())
        assert held(lmdb_url, key) == [False]


@pytest.mark.parametrize("cancel", [False, True])
def test_a_jobs_parts_go_when_it_commits_or_is_cancelled(store, store_url, tmp_path, cancel):
    write_table(store, KEYS, VECTORS)
    write_table(store, KEYS, -VECTORS, job="j", part=0, parts=1, scratch_dir=str(tmp_path))
    assert (-VECTORS[0]).tobytes() in files_bytes(tmp_path)
    assert store.erase("m", "t", KEYS[:1], cancel_exports=cancel).exports_in_progress == (not cancel)
    if not cancel:
        store.commit("m", "j")
        assert scanned(store.snapshot("m")) == as_dict(KEYS[1:], -VECTORS[1:])
    assert files_bytes(tmp_path) == b""
    assert not any(held(store_url, KEYS[0], VECTORS[0], -VECTORS[0]))


@pytest.mark.parametrize("options", [{}, {"dtype": "int8"}, {"no_table": "*"}], ids=str)
def test_a_dense_tables_row_is_blank_and_not_found(lmdb, lmdb_url, options):
    def write():
        with lmdb.writer("m", **options) as writer:
            writer.add("t", VECTORS, table=True)

    write()
    expected = lmdb.snapshot("m").tensor("t")
    expected[[3, 59]] = 0
    lmdb.erase("m", "t", [3, 59, 1000])
    write()
    write_table(lmdb, [3], VECTORS[3:4], base="live")
    for version in (1, 2, 3):
        snapshot = lmdb.snapshot("m", version)
        assert lmdb.verify("m", version).ok
        assert np.array_equal(snapshot.tensor("t"), expected)
        assert snapshot.lookup("t", [2, 3, 59]).found.tolist() == [True, False, False]
    assert not any(held(lmdb_url, VECTORS[3], VECTORS[59]))


def test_lookups_stop_before_the_rewrite_begins(store_url, tmp_path):
    with kvexport.open_store(store_url, cache_mb=8) as reader, kvexport.open_store(store_url) as store:
        write_table(store, KEYS, VECTORS, default_vector="1")
        taken = reader.snapshot("m")
        assert taken.preload(60) and taken.lookup("t", KEYS).found.all()

        def stop(*_):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            store.erase("m", "t", KEYS[:1], progress=stop)
        assert held(store_url, VECTORS[0]) == [True] and not store.erased("m")[0].finished
        for snapshot in (reader.snapshot("m"), taken):
            rows = snapshot.lookup_many({"t": KEYS[:2]}, missing="default")["t"]
            assert (rows.found.tolist(), rows.vectors.tolist()) == ([False, True], [[1] * 8, VECTORS[1].tolist()])
            assert scanned(snapshot) == as_dict(KEYS[1:], VECTORS[1:])
        for hand_on in (
            lambda: store.copy("m", store, as_model="c"),
            lambda: store.restore("m", tmp_path / "x.parquet"),
        ):
            with pytest.raises(kvexport.StoreError, match="still holds erased keys"):
                hand_on()
        write_table(store, [1], VECTORS[-1:], base="live")
        store.erase("m", "t", KEYS[:1])
        assert held(store_url, VECTORS[0]) == [False] and store.erased("m")[0].finished
        assert reader.snapshot("m").preload(60)
        assert reader.snapshot("m").lookup("t", KEYS[:2]).found.tolist() == [False, True]


def test_a_running_server_follows(lmdb, lmdb_url):
    write_history(lmdb)
    with Server(lmdb_url, "--cache-mb", 8, "--queue-timeout", 600, "--store-timeout", 600) as server:

        def found():
            body = {"tables": {"t": {"keys": KEYS[[0, 4]].tolist()}}}
            replies = [server.http.post("/v1/models/m/lookup", json=body | {"version": v}) for v in ("live", 1)]
            return [reply.raise_for_status().json()["tables"]["t"]["found"] for reply in replies]

        def wait_for_it(*_):
            wait_until(lambda: found() == [[False, True]] * 2, "the server to hide the key")

        assert found() == [[True, True]] * 2
        assert lmdb.erase("m", "t", KEYS[:1], progress=wait_for_it).rewritten
        assert found() == [[False, True]] * 2


def test_the_catalog_requires_the_feature_for_as_long_as_keys_are_erased(lmdb, lmdb_url):
    def envelope():
        fields = msgpack.unpackb(open_backend(lmdb_url).shelf("m").catalog())
        return fields["format"], fields.get("requires")

    write_table(lmdb, KEYS, VECTORS)
    lmdb.erase("m", "t", KEYS[:1])
    assert envelope() == (3, ["erasures", "packed"])
    lmdb.lift_all("m", "t")
    assert (envelope(), lmdb.erased("m")) == ((3, ["packed"]), [])


def test_the_record_is_as_the_guide_says(lmdb, lmdb_url):
    write_table(lmdb, [7], VECTORS[:1])
    lmdb.erase("m", "t", [7])
    shelf = open_backend(lmdb_url).shelf("m")
    name = msgpack.unpackb(msgpack.unpackb(shelf.catalog())["body"], strict_map_key=False)["erased"]
    (table,) = msgpack.unpackb(msgpack.unpackb(shelf.get(name))["body"])["tables"]
    codes = {"numbers": (7 * 0x9E3779B97F4A7C15 % 2**64).to_bytes(8, "big"), "texts": xxh3_128_digest(b"7")}
    for field, code in codes.items():
        salted = int.from_bytes(code[:8], "big") ^ int.from_bytes(table["salt"][:8], "little")
        quick = int(mix(np.array([salted], np.uint64))[0]).to_bytes(8, "big")[:3]
        assert table[field] == quick + blake2b(code, digest_size=13, salt=table["salt"]).digest()

    shelf.remove([name])
    with pytest.raises(kvexport.StoreError, match="lift m --all"), mock.patch.dict(record._last_loaded, clear=True):
        kvexport.open_store(lmdb_url).snapshot("m")
    lmdb.lift_all("m")
    assert kvexport.open_store(lmdb_url).snapshot("m").version == 1


def test_bad_requests_change_nothing(lmdb, monkeypatch):
    write_table(lmdb, KEYS, VECTORS)
    monkeypatch.setattr("kvexport.erasure.record.MAX_KEYS", 2)
    for model, table, keys, message in [
        ("x", "t", [1], "no model"),
        ("m", "x", [1], "no table 'x'"),
        ("m", "t", [1, "a"], "not an integer"),
        ("m", "t", "12", "must be a list"),
        ("m", "t", [1, 2, 3], "above the limit"),
    ]:
        with pytest.raises((ValueError, kvexport.NotFoundError), match=message):
            lmdb.erase(model, table, keys)
    assert (lmdb.models(), lmdb.erased("m"), lmdb.history("m").exports_in_progress) == (["m"], [], 0)
    assert "does not have 1 of the keys, such as 5" in lmdb.erase("m", "t", [5, KEYS[0]]).warnings[0]


def test_the_commands(lmdb, lmdb_url, tmp_path):
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--store", lmdb_url])
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    write_table(lmdb, np.arange(-5, 5), VECTORS[:10])
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf1\r\n\r\n 2 \r\n")
    (tmp_path / "b.csv").write_text("name;user\nx;3\n")
    (tmp_path / "padded.txt").write_text("a \nb\n")
    assert "--yes" in run("erase", "m", "t", 0, status=2)
    assert "no option --key-file" in run("erase", "m", "t", "--key-file", "a", "--yes", status=2)
    assert "spaces around" in run("erase", "m", "t", "--keys-file", tmp_path / "padded.txt", "--yes", status=1)
    files = ("--keys-file", tmp_path / "a.txt", "--keys-file", f"{tmp_path}/b.csv:user")
    assert (
        run("erase", "m", "t", -5, *files, "--yes")
        == "Erased 4 keys from t of m, and rewrote 1 version.\nt had 4 of them.\n"
    )
    assert set(scanned(lmdb.snapshot("m"))) == {-4, -3, -2, -1, 0, 4}
    assert run("lift", "m", "t", 1, "--yes") == "Lifted the erasure of 1 key from t of m.\n"
    assert run("erased", "m", "t", 1, -5) == "1: not erased\n-5: erased\n"
    assert json.loads(run("erased", "m", "--json"))["tables"][0]["keys"] == 3
    run("lift", "m", "--all", "--yes")
    assert run("erased", "m") == "m has no erased keys.\n"
