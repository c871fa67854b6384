"""Keep a mapped file whole while it is read. Touching a page that was cut off, as `cp` does first, kills a process.

A lease makes whoever opens the file for writing wait. Linux grants leases on local files to their owner. Without one
only the size is checked, so a file that is cut during a read still kills the process.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from kvexport.backends.errors import BadObjectError
from kvexport.core.buffers import Guard

_LEASE_SECONDS = 0.025  # Taking a lease costs as much as a small lookup, so all reads in this time share one.
_IDLE_ROUNDS = 40
_COLD_PAGES = 32  # Since the last lease.


class MappedFile(Guard):
    """A context that any number of threads may be in. Entering raises if the file is not whole, or is being written."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.cold, self.warmed = True, False
        self._descriptor, self._process = os.open(path, os.O_RDONLY), os.getpid()
        self._leasable, self._ever_leased = sys.platform == "linux", False
        self._data: memoryview | None = None
        self._usage: resource.struct_rusage | None = None

    def data(self) -> memoryview:
        """Its bytes, which may be read only within the context. A page is read from disk when it is asked for."""
        if self._data is None:
            with self.path.open("rb") as file:  # The mapping must not share the descriptor that has the lease.
                mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
            mapping.madvise(mmap.MADV_RANDOM)
            self._data = memoryview(mapping)
        self._usage = None  # That opening it did not wait for the disk says nothing yet.
        return self._data

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)

    def admit(self) -> None:
        with _leases.lock:
            leased = self._leasable and self._lease()
            if (size := os.lseek(self._descriptor, 0, os.SEEK_END)) != self.size:
                raise BadObjectError(f"{self.path} is damaged: it has {size} bytes instead of {self.size}")
            self.admitted = leased
        self._note_disk_reads()

    def end_lease(self) -> None:
        """Later reads must ask again. The lease itself stays while any read is under way."""
        with _leases.lock:
            self.admitted = False
            if self in _leases.files and not self.readers:
                _leases.files.remove(self)
                # The system ends a lease that keeps a writer waiting, and the collector may close the file just now.
                with suppress(BlockingIOError, ValueError):
                    fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def forget_lease(self) -> None:
        """In a forked child, the lease and the reads under way are the parent's."""
        self.admitted, self.readers = False, 0

    def close(self) -> None:
        """The mapping goes with its last view."""
        with _leases.lock:
            self.end_lease()
            os.close(self._descriptor)
            self._descriptor, self._data, self._leasable = -1, None, False

    def _note_disk_reads(self) -> None:
        """Asking for a lookup's pages in advance takes system calls, which pay only while many come from the disk."""
        before, now = self._usage, resource.getrusage(resource.RUSAGE_SELF)
        self._usage = now
        if before:
            waited, read = now.ru_majflt - before.ru_majflt, (now.ru_inblock - before.ru_inblock) * 512 // mmap.PAGESIZE
            self.cold = max(waited, read if self.cold else 0) >= _COLD_PAGES

    def _lease(self) -> bool:
        try:
            if self._process != os.getpid():  # An inherited descriptor shares its lease with the parent.
                inherited = self._descriptor
                self._descriptor, self._process = os.open(f"/proc/self/fd/{inherited}", os.O_RDONLY), os.getpid()
                os.close(inherited)
            # The holder is told of a writer by a signal. The usual one would end it, and this one is ignored.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            # A writer that was there from the start may be a child that inherited the file from the export.
            if self._ever_leased:
                raise BadObjectError(f"{self.path} is being overwritten") from None
            return False
        except OSError:
            self._leasable = False
            return False
        self._ever_leased = True
        _leases.add(self)
        return True


class _Leases:
    """The files that this process has leases on. A thread ends those soon, and itself once there are no more."""

    def __init__(self) -> None:
        self.files: set[MappedFile] = set()
        self._rounds_left = 0  # The thread runs while there are any.
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, file: MappedFile) -> None:
        self.files.add(file)
        if not self._rounds_left:
            threading.Thread(target=self._end_all, name="kvexport-leases", daemon=True).start()
        self._rounds_left = _IDLE_ROUNDS

    def _end_all(self) -> None:
        while True:
            time.sleep(_LEASE_SECONDS)
            with self.lock:
                for file in list(self.files):
                    file.end_lease()
                self._rounds_left = _IDLE_ROUNDS if self.files else self._rounds_left - 1
                if not self._rounds_left:
                    return

    def _reset(self) -> None:
        self.lock = threading.RLock()  # The garbage collector may close a file in a thread that has it.
        self._rounds_left = 0
        while self.files:
            self.files.pop().forget_lease()


_leases = _Leases()
