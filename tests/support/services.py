"""A server started by any command, for tests of the ways that users start one."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.redis import HOST, wait_until


@contextmanager
def serving(words, port, **settings):
    """Waits until the port is ready for lookups, and afterwards ends all that the command started."""
    process = subprocess.Popen(list(map(str, words)), start_new_session=True, **settings)

    def ready():
        assert process.poll() is None, f"{words} exited with status {process.returncode}"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{HOST}:{port}/readyz", trust_env=False).is_success
        return False

    try:
        wait_until(ready, f"a server on port {port}")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
