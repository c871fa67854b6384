"""The last release's code, taken from this repository's history and run with today's dependencies."""

import compileall
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

NUMBER, COMMIT = "0.2.0", "d40a77a"
ROOT = Path(__file__).parent.parent
_PACKAGES = {"exporter": "kvexport", "backends": "kvexport/backends", "server": "kvexport/server"}


@cache
def unpacked() -> Path:
    """A directory for PYTHONPATH, under which `kvexport` is the release."""
    directory = ROOT / "build" / f"kvexport-{NUMBER}"
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "kvexport").exists():
        with TemporaryDirectory(dir=directory) as aside:
            subprocess.run(["tar", "-xf", "-", "-C", aside], input=_archive(), check=True)
            for folder, package in _PACKAGES.items():
                Path(aside, folder).rename(Path(aside, package))
            Path(aside, "kvexport").rename(directory / "kvexport")
    compileall.compile_dir(directory, quiet=1)  # As pip would have, even where Python may not write bytecode.
    return directory


def _archive() -> bytes:
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, *_PACKAGES], capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"kvexport {NUMBER} is commit {COMMIT}, which git cannot find in {ROOT}. Use a clone with the whole "
            f"history: `git fetch --unshallow` completes a shallow one. Git said: {archive.stderr.decode().strip()}"
        )
    return archive.stdout
