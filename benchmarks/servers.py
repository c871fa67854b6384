"""Starting HTTP servers, and the encodings that they speak."""

import json
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from tempfile import TemporaryFile
from typing import NamedTuple

import httpx
import msgpack
import numpy as np

from benchmarks.harness import KVEXPORT, ROOT, Word
from benchmarks.workload import MODEL, TABLE, Lookup
from kvexport.dtypes import Array
from tests.support.redis import HOST, free_port, wait_until


class Wire(NamedTuple):
    path: str
    media_type: str
    encode: Callable[[Array], bytes]  # Keys to a request's body.
    decode: Callable[[bytes], Array]  # A reply's body to its numbers, in any shape.

    def request(self, keys: Array) -> bytes:
        body = self.encode(keys)
        headers = f"Host: {HOST}\r\nContent-Type: {self.media_type}\r\nAccept: {self.media_type}"
        return f"POST {self.path} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

    def lookup(self, port: int) -> Lookup:
        def ask(keys: Array) -> Array:
            url, headers = (
                f"http://{HOST}:{port}{self.path}",
                dict.fromkeys(("Content-Type", "Accept"), self.media_type),
            )
            reply = httpx.post(url, content=self.encode(keys), headers=headers, timeout=60, trust_env=False)
            return self.decode(reply.raise_for_status().content).reshape(len(keys), -1)

        return ask


JSON = Wire(
    f"/v1/models/{MODEL}/lookup",
    "application/json",
    lambda keys: json.dumps({"tables": {TABLE: {"keys": keys.tolist()}}}).encode(),
    lambda reply: np.array(json.loads(reply)["tables"][TABLE]["vectors"], np.float32),
)
MSGPACK = Wire(
    JSON.path,
    "application/msgpack",
    lambda keys: msgpack.packb({"tables": {TABLE: {"keys": keys.astype("<i8").tobytes()}}}),
    lambda reply: np.frombuffer(msgpack.unpackb(reply)["tables"][TABLE]["vectors"], "<f4"),
)


@contextmanager
def listening(*command: Word) -> Iterator[int]:
    """Run a server that takes `--port`, and give the port once it accepts connections."""
    port = free_port()

    def accepts() -> bool:
        if process.poll() is not None:
            log.seek(0)
            raise RuntimeError(f"{command[0]} ended early:\n{log.read().decode()}")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    words = list(map(str, (*command, "--port", port)))
    with TemporaryFile() as log, subprocess.Popen(words, cwd=ROOT, stdout=log, stderr=log) as process:
        try:
            wait_until(accepts, f"{command[0]} to listen")
            yield port
        finally:
            process.terminate()


def serving(url: str, cache_mb: int = 0, *flags: Word) -> AbstractContextManager[int]:
    """`kvexport serve` with its defaults: one worker."""
    return listening(KVEXPORT, "serve", "--store", url, *(("--cache-mb", cache_mb) if cache_mb else ()), *flags)


def metric(port: int, name: str) -> float:
    """One of kvexport's, without labels."""
    page = httpx.get(f"http://{HOST}:{port}/metrics", trust_env=False).text
    return float(page.partition(f"\nkvexport_{name} ")[2].split()[0])
