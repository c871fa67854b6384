"""The source as users get it."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = {"exporter": "kvexport", "backends": "kvexport/backends", "server": "kvexport/server"}


def copy_source(directory):
    """Just what the Dockerfile builds from. As a copy, it also keeps builds out of the checkout."""
    directory.mkdir(exist_ok=True)
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        for name in line.split()[1:-1] if line.startswith("COPY") and "--from" not in line else ():
            if (ROOT / name).is_dir():
                shutil.copytree(
                    ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", ".*", "*.so")
                )
            else:
                shutil.copy(ROOT / name, directory)
    return directory
