"""Whether files can stay in the page cache."""

from contextlib import suppress
from pathlib import Path

# A container's page cache counts against its limit, which the system's own figures do not show.
_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def fits_in_memory(nbytes: int) -> bool:
    """It leaves as much again to others."""
    import psutil

    room = psutil.virtual_memory().available
    for limit in _LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
            room = min(room, int(limit.read_text()))
    return bool(2 * nbytes <= room)
