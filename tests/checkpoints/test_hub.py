"""hf:// against a mock hub. The command runs in its own process, as huggingface_hub reads its settings only once."""

import hashlib
import io
import json
import os
import re
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save
from werkzeug.utils import send_file
from werkzeug.wrappers import Response

import kvexport
from tests.support.tables import command, run
from tests.support.web import Server

pytestmark = pytest.mark.heavy

ROWS = np.arange(400_000, dtype=np.float32).reshape(-1, 8)
ROUTE = re.compile(
    r"(/api/(models|datasets)|/datasets)?/org/ranker"
    r"(/(?P<call>revision|tree|resolve)/(?P<revision>refs/pr/1|v/2|[^/]+)(/(?P<path>.*))?)?"
)


class Hub:
    """One flat repository. `on_download` is called whenever a file is asked for."""

    def __init__(self):
        self.commits, self.refs, self.on_download, self.status = {}, {}, lambda: None, None

    def commit(self, files, ref="main"):
        self.refs[ref] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.refs[ref]] = files
        return self.refs[ref]

    def __call__(self, environ, start_response):
        return self.reply(environ)(environ, start_response)

    def reply(self, environ):
        route = ROUTE.fullmatch(environ["PATH_INFO"])
        if self.status or not route:
            return Response("", self.status or 404, {} if self.status else {"X-Error-Code": "RepoNotFound"})
        if route["call"] == "resolve":
            self.on_download()
        commit = self.refs.get(route["revision"] or "main", route["revision"])
        if commit not in self.commits:
            return Response("", 404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if route["call"] == "resolve":
            return send_file(io.BytesIO(files[route["path"]]), environ, "application/octet-stream")
        if route["path"]:
            return Response("", 404, {"X-Error-Code": "EntryNotFound"})
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        return Response(json.dumps(tree if route["call"] == "tree" else {"id": "org/ranker", "sha": commit}))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Server(Hub()) as server:
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://{server.address}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield server.app


def model(last):
    """Only its end differs, which the first bytes of a file do not show."""
    return {"README.md": b"# Ranker", "model.safetensors": save({"emb": rows(last)})}


def rows(last):
    return np.vstack([ROWS, np.full((1, 8), last, np.float32)])


def exported(source, url, *flags):
    result = run("export", source, "--store", url, *flags)
    assert result.returncode == 0, result.stderr
    return kvexport.open_store(url)


@pytest.mark.parametrize("workers", [1, 2])
def test_commits_during_an_export_are_not_read(hub, lmdb_url, workers):
    first, later = hub.commit(model(1)), model(2)
    hub.on_download = lambda: hub.commit(later)
    with exported("hf://org/ranker", lmdb_url, "--workers", workers) as store:
        assert np.array_equal(store.snapshot("ranker").tensor("emb"), rows(1))
        assert store.history("ranker").versions[0].source == f"hf://org/ranker@{first}"


@pytest.mark.parametrize(("ref", "rest"), [("v/2", "@v%2F2/model.safetensors"), ("refs/pr/1", "@refs/pr/1/")])
def test_a_revision_can_be_named(hub, lmdb_url, ref, rest):
    hub.commit(model(1))
    hub.commit(model(2), ref)
    with exported(f"hf://org/ranker{rest}", lmdb_url, "--model", "m") as store:
        assert np.array_equal(store.snapshot("m").tensor("emb"), rows(2))


def test_a_table_is_not_named_after_the_commit(hub, lmdb_url):
    file = io.BytesIO()
    pq.write_table(pa.table({"id": [7], "vector": [[1.0, 2.0]]}), file)
    hub.commit({"part-0.parquet": file.getvalue()})
    with exported("hf://datasets/org/ranker", lmdb_url) as store:
        assert list(store.snapshot("ranker").tables) == ["ranker"]


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [("org/ranker@typo", None, "no such file, repository or revision"), ("org/ranker", 401, "needs credentials")],
)
def test_failures_name_their_cause(hub, source, status, message):
    hub.commit(model(1))
    hub.status = status
    assert message in run("inspect", f"hf://{source}").stderr


def test_watch_follows_a_branch(hub, lmdb_url):
    hub.commit(model(1))
    arguments = command("watch", "hf://org/ranker", "--store", lmdb_url, "--interval", 0.05, "--json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["version"] == 1
            hub.commit(model(2))
            assert json.loads(process.stdout.readline())["version"] == 2
        finally:
            process.terminate()
    with kvexport.open_store(lmdb_url) as store:
        assert np.array_equal(store.snapshot("ranker").tensor("emb"), rows(2))
