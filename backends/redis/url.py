"""Read a Redis URL once, into everything that connecting needs."""

from __future__ import annotations

import logging
import math
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from kvexport.backends.errors import StoreError
from kvexport.backends.redis.sockets import Address

log = logging.getLogger("kvexport")


def _is_on(text: str) -> bool:
    return text.upper() not in ("0", "F", "FALSE", "N", "NO")


def _verify_flags(text: str) -> int:
    return sum({ssl.VerifyFlags[name.strip()] for name in text.strip("[]").split(",")})


_SECRET_OPTIONS = {"password", "sentinel_password", "ssl_password"}
_OPTIONS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("prefix", "username", "password", "client_name"), str),
    **dict.fromkeys(("timeout", "socket_timeout", "socket_connect_timeout"), float),
    "db": int,
    "max_connections": int,
    "socket_keepalive": _is_on,
}
_TLS_OPTIONS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_ciphers"), str),
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_password"), str),
    **dict.fromkeys(("ssl_include_verify_flags", "ssl_exclude_verify_flags"), _verify_flags),
    "ssl_cert_reqs": lambda text: ssl.VerifyMode[f"CERT_{text.upper()}"],
    "ssl_check_hostname": _is_on,
    "ssl_min_version": lambda text: ssl.TLSVersion(int(text)),
}
_SENTINEL_OPTIONS = dict.fromkeys(("sentinel_username", "sentinel_password"), str)
# These tune redis-py. They are accepted, and ignored, so that an application's URL works as it is.
_IDLE_OPTIONS = {
    *("protocol", "health_check_interval", "retry_on_timeout", "retry_on_error", "socket_read_size"),
    *("decode_responses", "encoding", "encoding_errors"),
}
_ESCAPING = "Percent-encode any of / ? # @ [ ] in a password"


@dataclass(frozen=True)
class Target:
    location: str
    seeds: list[Address]
    service: str | None  # If set, the seeds are Sentinels and this names their primary.
    prefix: str
    timeout: float
    max_connections: int  # The limit applies to each node.
    tls: bool
    options: dict[str, Any] = field(repr=False)
    warned: set[str] = field(default_factory=set, repr=False, compare=False)

    def error(self, problem: object) -> StoreError:
        return StoreError(f"{self.location}: {self._without_passwords(str(problem))}")

    def warn_once(self, problem: str) -> None:
        if problem not in self.warned:
            self.warned.add(problem)
            log.warning("%s", self._without_passwords(problem))

    def _without_passwords(self, text: str) -> str:
        """A server may quote what it was sent."""
        for name in _SECRET_OPTIONS & self.options.keys():
            text = re.sub(rf"(?<!\w){re.escape(self.options[name])}(?!\w)", "***", text)
        return text


def parse_url(scheme: str, rest: str, timeout: float) -> Target:
    """`rest` follows the `://`. No error quotes it: in a malformed URL any part may be the password."""
    try:
        return _parse(scheme, urlsplit(f"//{rest.strip()}"), timeout)
    except (ValueError, KeyError):
        pass  # Raising from here would keep the parser's message in the chain.
    raise StoreError(f"The {scheme}:// URL has a malformed host, port, database or option value. {_ESCAPING}")


def _parse(scheme: str, url: SplitResult, timeout: float) -> Target:
    tls, sentinel = scheme.startswith("rediss"), scheme.endswith("+sentinel")
    if url.fragment or ("@" in url.path and scheme != "unix"):
        raise ValueError
    query = dict(parse_qsl(url.query, keep_blank_values=True))
    known = _OPTIONS | (_TLS_OPTIONS if tls else {}) | (_SENTINEL_OPTIONS if sentinel else {})
    if unknown := sorted(query.keys() - known.keys() - _IDLE_OPTIONS):
        if "@" in url.query:
            raise ValueError
        raise StoreError(f"Unknown option {unknown[0]!r} for {scheme}://. Its options are {', '.join(sorted(known))}")

    credentials, _, hosts = url.netloc.rpartition("@")
    service, database = None, url.path.strip("/")
    if scheme == "unix":
        if hosts or not url.path:
            raise StoreError("A unix:// URL needs the socket's absolute path, as in unix:///run/redis.sock?db=0")
        seeds, database = [(unquote(url.path), 0)], ""
    elif sentinel:
        service, _, database = map(unquote, database.partition("/"))
        if not service:
            raise StoreError(f"The URL names no service. Write {scheme}://host:port,host:port/service/db")
        seeds = [_address(host, 26379) for host in hosts.split(",")]
    else:
        seeds = [_address(hosts, 6379)]

    options: dict[str, Any] = {"db": int(database or 0)}
    options |= {name: parse(query[name]) for name, parse in known.items() if query.get(name)}
    options |= {name: unquote(text) for name, text in (("username", url.username), ("password", url.password)) if text}
    timeout = options.get("timeout", options.get("socket_timeout", timeout))
    max_connections = options.get("max_connections", 64)
    if not 0 < timeout < math.inf or max_connections < 1 or options["db"] < 0:
        raise StoreError("A Redis timeout and max_connections must be above zero, and a database number at least zero")

    user = credentials.partition(":")[0] if ":" in credentials else ""  # Some tools read a lone word as the password.
    public = urlencode({name: value for name, value in query.items() if name not in _SECRET_OPTIONS}, safe="/:{}")
    location = f"{scheme}://{user and user + '@'}{hosts}{url.path}{public and '?' + public}"
    return Target(location, seeds, service, options.get("prefix", "kvexport"), timeout, max_connections, tls, options)


def _address(text: str, default_port: int) -> Address:
    url = urlsplit(f"//{text}")
    return unquote(url.hostname or "localhost"), url.port or default_port
