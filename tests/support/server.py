"""A real `kvexport serve` process on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.redis import wait_until

PATIENT = ("--queue-timeout", 600, "--store-timeout", 600)  # A busy machine must not turn a right reply into a 503.


class Server:
    """`with Server(url, "--workers", 2, env={"KVEXPORT_API_KEYS": "k"}) as server`.

    `server.http` is a client for it. `prefix` is a command to run it under; `verify` is an SSL context for HTTPS.
    """

    def __init__(self, store_url, *flags, env=None, prefix=(), verify=True):
        self.command = [*prefix, sys.executable, "-m", "kvexport", "serve", "--store", str(store_url), *map(str, flags)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVEXPORT_")}
        self._env = inherited | {"KVEXPORT_PORT": "0"} | (env or {})
        self._verify = verify
        self.http = None

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(prefix="kvexport-serve-")
        self.process = subprocess.Popen(
            self.command, env=self._env, stdout=self._log, stderr=self._log, start_new_session=True
        )
        try:
            wait_until(self._address, "the server to take a port")
            self.url, self.port = self._address()[1], int(self._address()[2])
            self.http = httpx.Client(base_url=self.url, verify=self._verify, timeout=60, trust_env=False)
            self.http.get("/healthz").raise_for_status()
        except BaseException as error:
            log = self.log
            self.__exit__()
            raise RuntimeError(f"The server did not start:\n{log}") from error
        return self

    def __exit__(self, *_):
        if self.http:
            self.http.close()
        with suppress(subprocess.TimeoutExpired):
            self.stop(timeout=10)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._last_log = self.log
        self._log.close()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """Standard output and standard error so far."""
        return self._last_log if self._log.closed else Path(self._log.name).read_text()

    def workers(self):
        """The processes that answer requests."""
        parent = psutil.Process(self.pid)
        return [child for child in parent.children() if "--multiprocessing-fork" in child.cmdline()] or [parent]

    def stop(self, timeout=60):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(timeout)

    def _address(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"It exited with status {self.process.returncode}")
        return re.search(r" on (https?://\S+:(\d+))", self.log)
