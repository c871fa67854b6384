"""Opening a socket to a server, with TLS if the URL asks for it. The options are named as in redis-py's URLs."""

from __future__ import annotations

import socket
import ssl
from contextlib import ExitStack
from typing import Any

Address = tuple[str, int]  # It is a host and its port, or the path of a Unix socket and 0.

_WRONG_NAME = (62, 64)  # These are OpenSSL's codes for a host name and an IP address that do not match.
_OUT_OF_DATE = (9, 10)


def dial(address: Address, options: dict[str, Any], seconds: float) -> socket.socket:
    seconds = min(seconds, options.get("socket_connect_timeout", seconds))
    if address[1]:
        opened = socket.create_connection(address, seconds)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, options.get("socket_keepalive", True))
        return opened
    with ExitStack() as on_failure:
        opened = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        opened.settimeout(seconds)
        opened.connect(address[0])
        on_failure.pop_all()
    return opened


def tls_context(options: dict[str, Any]) -> ssl.SSLContext:
    context, verify_mode = ssl.create_default_context(), options.get("ssl_cert_reqs", ssl.CERT_REQUIRED)
    context.check_hostname = verify_mode != ssl.CERT_NONE and options.get("ssl_check_hostname", True)
    context.verify_mode = verify_mode
    context.verify_flags |= options.get("ssl_include_verify_flags", 0)
    context.verify_flags &= ~options.get("ssl_exclude_verify_flags", 0)
    context.minimum_version = options.get("ssl_min_version", context.minimum_version)
    if "ssl_certfile" in options:
        context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), options.get("ssl_password", ""))
    if any(authorities := [options.get(f"ssl_ca_{kind}") for kind in ("certs", "path", "data")]):
        context.load_verify_locations(*authorities)
    if "ssl_ciphers" in options:
        context.set_ciphers(options["ssl_ciphers"])
    return context


def is_wrong_name(error: ssl.SSLCertVerificationError) -> bool:
    return error.verify_code in _WRONG_NAME


def advice(error: ssl.SSLCertVerificationError) -> str:
    if is_wrong_name(error):
        return (
            "Use a name from the certificate in the URL. The nodes of a cluster must also announce theirs, with "
            "cluster-announce-hostname, and Sentinel with announce-hostnames. ?ssl_check_hostname=false skips the check"
        )
    if error.verify_code in _OUT_OF_DATE:
        return "Renew the certificate, or correct this machine's clock"
    return "Name the authority that signed it with ?ssl_ca_certs=FILE"
