"""A disk that really fills up: a small tmpfs, mounted in a private namespace that ends with the test."""

import os
import subprocess
import sys

_MOUNT = 'mount -t tmpfs -o size="$1" tmpfs "$2" && shift 2 && exec "$@"'


def run_on_small_disk(directory, size, function, *arguments):
    """Call `function(directory, *arguments)` in a new process, to which `directory` is a disk of `size` bytes."""
    name = function.__name__
    program = f"from pathlib import *; from {function.__module__} import {name}; {name}(*{(directory, *arguments)!r})"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh", str(size), str(directory)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([*command, sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
