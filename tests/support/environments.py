"""Virtual environments with other versions of the dependencies, kept in .tools/ and reused."""

import fcntl
import hashlib
import os
import subprocess
import sys

import tomli

from tests.support.source import ROOT, copy_source

PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = "python" + PROJECT["requires-python"].removeprefix(">=")


def declared(*extras):
    """What pyproject.toml requires, with these extras."""
    return [*PROJECT["dependencies"], *(line for extra in extras for line in PROJECT["optional-dependencies"][extra])]


def run_with(requirements, *arguments, directory):
    """Runs the oldest supported Python on today's source, with just these packages. `directory` must be new.

    The source is installed there, so an environment cannot hold a stale copy, and checkouts can share it.
    """
    python, package = _python_with(requirements), directory / "installed"
    _install(python, "--no-deps", "--target", package, copy_source(directory / "source"))
    subprocess.run([python, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": str(package)}, check=True)


def _install(python, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *arguments], check=True)


def _python_with(requirements):
    digest = hashlib.sha256(repr([OLDEST_PYTHON, *sorted(requirements)]).encode()).hexdigest()[:12]
    home = (ROOT / ".tools" / "environments" / digest).resolve()
    python, complete = home / "bin" / "python", home / "requirements.txt"
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and python.exists()):
            subprocess.run([OLDEST_PYTHON, "-m", "venv", "--clear", "--without-pip", home], check=True)
            _install(python, "--only-binary", ":all:", *requirements)
            complete.write_text("\n".join(requirements))
    return python
