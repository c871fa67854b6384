"""API keys, TLS, the log, and how the command starts."""

import json
import logging.config
import os
import ssl
import subprocess

import httpx
import pytest
import trustme
from click.testing import CliRunner

import kvexport
from kvexport.cli.serve import serve
from kvexport.server import launch
from tests.server.load import publish
from tests.server.sample import LOOKUP, failure, lookup, rows
from tests.support.redis import RedisServer, free_port
from tests.support.server import Server

PUBLIC = ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"]


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return tmp_path


def test_every_route_with_data_needs_a_key_and_no_key_is_logged(sample_url, tmp_path):
    (tmp_path / "keys").write_text("third-secret\r\n\n")
    env = {"KVEXPORT_API_KEYS": "first-secret, second-secret", "KVEXPORT_ACCESS_LOG": "1"}
    with Server(
        sample_url, "--api-keys-file", tmp_path / "keys", "--no-auth", "--log-format", "json", env=env
    ) as server:
        server.http.headers["Host"] = "any.test"
        for path, operations in server.http.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                response = server.http.request(method, path.format(model="ranker", name="user", version=1))
                assert (response.status_code, bool(operation["security"])) == (
                    (200, False) if path in PUBLIC else (401, True)
                )
        assert server.http.get("/docs").status_code == server.http.get("/").status_code == 200
        for wrong in ("Bearer", "Bearer first-secre", "Bearer first-secrets", "Basic first-secret", b"Bearer \xff"):
            server.http.headers.update([("Authorization", wrong)])
            assert failure(lookup(server, "user", [7])) == (401, "unauthorized")
        assert lookup(server, "user", [7]).headers["WWW-Authenticate"] == "Bearer"
        for right in ("Bearer first-secret", "bearer second-secret", "Bearer third-secret"):
            server.http.headers["Authorization"] = right
            assert rows(lookup(server, "user", [7]))["found"] == [True]
        server.http.get("/a%0Ab?key=first-secret")
    assert "secre" not in server.log
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert {(LOOKUP, 200), (LOOKUP, 401), ("/a\nb", 404)} <= {(line.get("path"), line.get("status")) for line in lines}


def test_https(sample_url, authority):
    flags = ["--tls-cert", authority / "cert.pem", "--tls-key", authority / "key.pem"]
    with Server(sample_url, *flags, verify=ssl.create_default_context(cafile=authority / "ca.pem")) as server:
        assert server.url.startswith("https://127.0.0.1:")
        assert rows(lookup(server, "user", [7]))["found"] == [True]
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{server.port}/healthz", trust_env=False)


def test_redis_over_tls_as_a_user_who_can_only_read(authority):
    port = free_port()
    config = (
        f"tls-port {port}\ntls-cert-file {authority}/cert.pem\ntls-key-file {authority}/key.pem\ntls-auth-clients no\n"
        "user reader on >hush-hush ~kvexport* +@read +@connection +cluster|slots\n"
    )
    with RedisServer(config=config) as redis, kvexport.open_store(redis.url) as store:
        publish(store, 1)
        with Server(f"rediss://reader:hush-hush@127.0.0.1:{port}?ssl_ca_certs={authority}/ca.pem") as server:
            assert rows(lookup(server, "user", [7]))["vectors"] == [[1, 0, 7, 0.5]]
            assert "hush" not in server.http.get("/v1/models/other").text + server.log


@pytest.fixture
def start(monkeypatch, sample_url):
    """Run the command up to where it would take its port, since tests listen on loopback only."""

    def listen(host, port):
        raise OSError(f"would listen on {host}")

    monkeypatch.setattr(launch, "_listen", listen)
    monkeypatch.setattr(launch, "_allow_many_connections", lambda: None)
    monkeypatch.setattr(logging.config, "dictConfig", lambda _: None)
    return lambda *flags, **env: CliRunner().invoke(serve, ["--store", sample_url, *flags], env=env).exception


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_beyond_loopback_it_needs_keys_or_no_auth(start, host):
    assert "--no-auth" in str(start("--host", host)) and "--no-auth" in str(start(KVEXPORT_HOST=host or "0"))
    assert "--no-auth" in str(start("--host", host, "--allowed-hosts", "*", KVEXPORT_NO_AUTH="0"))
    for started in (
        start("--host", host, "--no-auth"),
        start("--host", host, KVEXPORT_NO_AUTH="1"),
        start("--host", host, KVEXPORT_API_KEYS="key"),
    ):
        assert "would listen" in str(started)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_on_loopback_it_needs_neither(start, host):
    assert "would listen" in str(start("--host", host))


def test_an_empty_key_setting_is_refused(start, tmp_path):
    (tmp_path / "keys").write_text("\n")
    for flags, env in [
        (["--api-keys", ""], {}),
        (["--api-keys-file", str(tmp_path / "keys")], {}),
        ([], {"KVEXPORT_API_KEYS": ""}),
        ([], {"KVEXPORT_API_KEYS_FILE": ""}),
    ]:
        assert "empty" in str(start(*flags, **env))
        assert "would listen" in str(start(*flags, "--no-auth", **env))


def test_without_keys_it_answers_only_under_its_own_names(sample_url):
    def ask(host, path="/v1/models/ranker/tables/user?key=7"):
        return server.http.get(path, headers={"Host": host})

    with Server(sample_url, "--no-auth", "--allowed-hosts", "KV.test,b.test", "--allowed-hosts", "*.svc") as server:
        for host in ("localhost:1", "LocalHost.", "a.localhost", "[::1]:80", "192.0.2.1", "kv.test:80", "a.b.svc"):
            assert ask(host).is_success
        for host in ("other.test", "localhost.test", "127.0.0.1.test:80", "a.kv.test", "svc", "xsvc", "[x]", "a:b:c"):
            assert failure(ask(host)) == failure(ask(host, "/")) == (403, "host_not_allowed")
        assert "'--allowed-hosts=$(x)'" in ask("$(x)").json()["error"]
    assert "Traceback" not in server.log


@pytest.mark.heavy
def test_what_cannot_work_fails_at_the_start_with_one_message(sample_url, sample_server, authority):
    for url, flags, words in [
        (sample_url, ["--port", sample_server.port], "Choose another --host or --port"),
        (sample_url, ["--api-keys", " , "], "empty"),
        (sample_url, ["--allowed-hosts", "http://kv:80"], "without a scheme or port"),
        (sample_url, ["--tls-cert", authority / "cert.pem"], "PEM certificate"),
        (sample_url, ["--tls-key", authority / "key.pem"], "needs --tls-cert"),
        ("mongo://store", ["--workers", 2], "Unknown store scheme"),
    ]:
        env = os.environ | {"KVEXPORT_PORT": "0"}
        result = subprocess.run(Server(url, *flags).command, capture_output=True, text=True, timeout=60, env=env)
        assert result.returncode in (1, 2)
        assert words in result.stderr and "Traceback" not in result.stderr


def test_replies_and_the_log_name_the_request_and_the_version(sample_url):
    def ask(path, **headers):
        return server.http.get(f"/v1/models/ranker{path}", headers=headers).headers

    with Server(sample_url, "--access-log", "--log-format", "json") as server:
        assert ask("/tables/user?key=7&version=canary", **{"X-Request-Id": "trace-1"})["X-Request-Id"] == "trace-1"
        for path in ("", "/versions/1", "/tables/user?key=7", "/tables/user?key=8&missing=error", "/tensors/step"):
            assert ask(path)["Kvexport-Version"] == "1"
        assert lookup(server, "tags", [1] * 5000).headers["Kvexport-Version"] == "1"
        assert "kvexport-version" not in {**ask("/versions/9"), **server.http.get("/readyz").headers}
        made = [ask("/none", **{"X-Request-Id": given})["X-Request-Id"] for given in ("", "a b", "x" * 201)]
        assert len(set(made)) == 3 and {len(one) for one in made} == {32}
    logged = {line.get("request_id"): line.get("version") for line in map(json.loads, server.log.splitlines())}
    assert (logged["trace-1"], logged[made[0]]) == (2, None)
