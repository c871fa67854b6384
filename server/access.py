"""Who may read: those with an API key, or without keys, those who reach the server under a name of its own."""

import hashlib
import hmac
import ipaddress
import re
from functools import lru_cache
from pathlib import Path

from kvexport.errors import OptionError
from kvexport.findings import to_paste
from kvexport.server.settings import Settings

_NAME = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_NAME_AND_PORT = re.compile(r"(?:\[(.*)\]|(.*?)\.?)(?::[0-9]*)?", re.DOTALL)


class UnauthorizedError(Exception):
    """The request has no valid API key."""


class ForeignHostError(Exception):
    """The request is addressed to a name that is not the server's."""


class Access:
    def __init__(self, settings: Settings, address: str) -> None:
        """Refuse to serve openly by accident. `address` is the IP address that the server is about to listen on."""
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in _api_keys(settings)]
        self._names = ("localhost", "*.localhost", settings.host.lower(), *_allowed_names(settings))
        self.needs_key = bool(self._key_digests)
        if self.needs_key or settings.no_auth:
            return
        if settings.api_keys is not None or settings.api_keys_file is not None:
            raise OptionError(
                "API keys were asked for, but the list of them is empty. Put a key in KVEXPORT_API_KEYS or in "
                "--api-keys-file, or pass --no-auth to serve without keys"
            )
        if not ipaddress.ip_address(address).is_loopback:
            raise OptionError(
                f"without API keys, anyone who can reach {address} could read every model. Set KVEXPORT_API_KEYS, or "
                "pass --no-auth if that is what you want"
            )

    def check_key(self, authorization: bytes) -> None:
        if not self.needs_key:
            return
        scheme, _, key = authorization.partition(b" ")
        digest = hashlib.sha256(key.strip(b" ")).digest()  # Its length hides the key's.
        if not sum(hmac.compare_digest(digest, known) for known in self._key_digests) or scheme.lower() != b"bearer":
            raise UnauthorizedError("this server needs a valid API key: send `Authorization: Bearer KEY`")

    def check_host(self, host: bytes) -> None:
        """A web page can point its own name at this server, and then read it. It cannot hide that name."""
        if not self.needs_key and (name := _foreign_name(host, self._names)):
            raise ForeignHostError(
                f"this server has no API keys, and so does not answer under the name {name!r:.200}. "
                f"If that name is yours, start it with {to_paste(f'--allowed-hosts={name[:253]}')}"
            )


def _api_keys(settings: Settings) -> list[str]:
    listed = (settings.api_keys or "").split(",")
    if settings.api_keys_file:
        listed += Path(settings.api_keys_file).read_text("utf-8-sig").splitlines()
    return [key.strip() for key in listed if key.strip()]


def _allowed_names(settings: Settings) -> list[str]:
    names = [name.removesuffix(".") for name in " ".join(settings.allowed_hosts).lower().replace(",", " ").split()]
    for name in names:
        if not (_NAME.fullmatch(name) or _is_address(name)):
            raise OptionError(
                f"--allowed-hosts takes names without a scheme or port, such as kv.internal or '*.svc', not {name!r}"
            )
    return names


@lru_cache(64)
def _foreign_name(host: bytes, own: tuple[str, ...]) -> str | None:
    """Give the name in a Host header, unless it is an IP address or one of our own."""
    parts = _NAME_AND_PORT.fullmatch(host.decode("latin-1").lower().strip())
    assert parts
    name = parts[1] or parts[2] or ""
    is_own = any(name.endswith(one[1:]) if one.startswith("*") else name == one for one in own)
    return None if is_own or _is_address(name) else name


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
