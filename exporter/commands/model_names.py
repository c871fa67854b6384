"""The name of a model that is exported without --model."""

from __future__ import annotations

import re

from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import to_paste
from kvexport.names import is_name
from kvexport.versions.model import Model

_COUNTER = re.compile(r"(?<![a-z])[0-9a-f]{40}|[0-9]+")  # A commit's hash, or a step, a date or a run's number.


def default_model_name(path: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", Location.parse(path).name.lstrip(".").partition(".")[0]).strip("-")[:128]
    return name if is_name(name) else "model"


def require_same_source(model: Model, path: str) -> None:
    """Many teams save a `model.pt`. Paths that differ only in their numbers are taken for one team's."""
    versions, location = model.catalog().versions, Location.parse(path).pinned()
    last = next((version.source for version in reversed(versions) if version.fingerprint), None)
    ours, theirs = (_COUNTER.sub("0", source).rstrip("/") + "/" for source in (str(location), last or ""))
    if versions and not (last and theirs.startswith(ours)):
        raise CheckpointError(
            f"{location} would be named {model.name!r}, but that model came from {last or 'a writer'}. Pass "
            f"{to_paste('--model', model.name)} to replace it, or --model with another name"
        )
