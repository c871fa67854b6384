"""What file times say about a save that was written over an older one, and stopped before it replaced the index.

Where both saves have the same shapes, nothing in the files tells them apart. A copy sets times in any order too, but
it keeps going, whereas the files of two saves have the training between them.
"""

import re
from collections.abc import Sequence

from kvexport.checkpoints.files import Location
from kvexport.findings import Finding, hold, to_paste

SAME_MOMENT = 0.05  # Seconds; a few ticks of a file system's clock.
PAUSE = 1.0  # Seconds that a copy may lose between two files.
SLOW_COPY = 10e6  # Bytes a second.
COMMIT = re.compile(r"/snapshots/[0-9a-f]{40}/")
UNEVEN = 4  # A pause tells only if it is so many times the one before the index, which a save writes at once.


def newer_files(files: Sequence[Location], index: Location) -> list[Location]:
    """Those that were written after the index, if others were not."""
    newer = [file for file in files if seconds_after(file, index) > SAME_MOMENT]
    return newer if len(newer) < len(files) else []


def time_to_copy(files: Sequence[Location]) -> float:
    return SAME_MOMENT + sum(file.size for file in files) / SLOW_COPY


def mixed_saves(files: Sequence[Location], index: Location) -> list[Finding]:
    """A hold if the index and some files are followed by a pause that no copy explains, and then by the others."""
    newer = newer_files(files, index)
    if not newer:
        return []
    first = min(newer, key=lambda file: seconds_after(file, index))
    pause = seconds_after(first, index)
    pace = min(seconds_after(index, file) for file in set(files) - set(newer))
    if pause <= max(PAUSE + time_to_copy([first]), UNEVEN * pace):
        return []
    return [hold(mixed(first, index))]


def mixed_shards(shards: Sequence[Location], index: Location) -> list[Finding]:
    """A save rewrites numbered shards from the first on. A download that was slow or resumed ends with the last."""
    if COMMIT.search(index.path):  # Hugging Face's cache keeps the files that a commit did not change.
        return []
    newer = newer_files(shards, index)
    return mixed_saves(shards, index) if newer == list(shards[: len(newer)]) else []


def mixed(file: Location, index: Location) -> str:
    return (
        f"{file} was rewritten after {index.name}, and other files were not: a save over this checkpoint is running "
        "or was interrupted, so it holds parts of two. Save it again, to a new directory. "
        f"If you know that only the times changed, run: {to_paste('touch', index)}"
    )


def seconds_after(file: Location, other: Location) -> float:
    return 0 if file.modified is None or other.modified is None else file.modified - other.modified
