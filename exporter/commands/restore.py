"""Gives a stored version back as safetensors or Parquet files, which export again to the same answers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.remote import WEB, RemoteFile
from kvexport.checkpoints.restored.description import PARQUET_INDEX, Description
from kvexport.commands.restore_entries import Entries
from kvexport.commands.restore_safetensors import write_safetensors
from kvexport.errors import CheckpointError, OptionError
from kvexport.options import require_local
from kvexport.snapshots.snapshot import Snapshot

FORMATS = ("safetensors", "parquet")


def restore(snapshot: Snapshot, out: str | os.PathLike[str], format: str | None = None) -> None:
    """Write `snapshot` to `out`, a path or an fsspec URL that must not exist.

    Without a `format`, a name that ends in .parquet gives Parquet and any other gives safetensors.
    """
    target = Location.parse(out)
    format = format or ("parquet" if Path(target.name).suffix == ".parquet" else "safetensors")
    plain = Entries(snapshot)
    key_maps = plain.key_maps
    description = Description(snapshot.model, snapshot.version, plain.described(), 2 if key_maps else 1, key_maps)
    write = partial(_writer(format), plain, description)
    if target.is_local:
        require_local(str(out).removeprefix("file://"), "--out")
        _write_here(write, Path(target.path))
    else:
        _upload(write, target)


def _write_here(write: Callable[[Path], None], out: Path) -> None:
    """It appears only once it is complete."""
    _refuse_existing(out, os.path.lexists(out))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kvexport-restore-", dir=out.parent) as scratch:
        draft = Path(scratch, out.name)
        write(draft)
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        _refuse_existing(out, os.path.lexists(out))
        draft.rename(out)


def _upload(write: Callable[[Path], None], out: Location) -> None:
    """By way of a local draft, because the writers seek and objects cannot be changed once they are written."""
    if RemoteFile(out.path).scheme in (*WEB, "hf"):
        raise OptionError(f"--out cannot write to {out}; restore to a directory or to object storage, and upload that")
    try:
        _refuse_existing(out, RemoteFile(out.path).info)
        with tempfile.TemporaryDirectory(prefix="kvexport-restore-") as scratch, ExitStack() as on_failure:
            draft = Path(scratch, "draft" + Path(out.name).suffix)
            write(draft)
            _refuse_existing(out, RemoteFile(out.path).info)
            # The index goes first, so that an export refuses a directory whose upload was killed.
            files = sorted(draft.iterdir(), key=lambda file: file.name != PARQUET_INDEX) if draft.is_dir() else [draft]
            for file in files:
                copy = RemoteFile((out / file.relative_to(draft).as_posix()).path)
                copy.upload(file)
                on_failure.callback(_remove, copy)
            on_failure.pop_all()
    except CheckpointError as error:
        raise OSError(str(error)) from None


def _remove(file: RemoteFile) -> None:
    with suppress(CheckpointError):  # The failure that led here is the one to report.
        file.remove()


def _writer(format: str) -> Callable[[Entries, Description, Path], None]:
    if format not in FORMATS:
        raise ValueError(f"--format takes {' or '.join(FORMATS)}, not {format!r}")
    if format == "safetensors":
        return write_safetensors
    from kvexport.commands.restore_parquet import write_parquet

    return write_parquet


def _refuse_existing(out: Path | Location, exists: object) -> None:
    if exists:
        raise FileExistsError(f"{out} already exists; remove it, or choose another --out")
