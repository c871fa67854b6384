"""Many writers, one version: each hands in a numbered part, and one commit publishes them all."""

from __future__ import annotations

from kvexport.errors import CheckpointError
from kvexport.layout import envelope
from kvexport.writing.commit import Commit
from kvexport.writing.parts import Part
from kvexport.writing.workspace import Workspace


def store_part(workspace: Workspace, name: str, part: Part) -> None:
    """The last attempt at a part replaces earlier ones whole, so a retried part counts once."""
    workspace.scratch.put(workspace.name(f"part-{name}"), [envelope.pack(part)], durable=False)


def load_part(workspace: Workspace, name: str) -> Part | None:
    data = workspace.scratch.get(workspace.name(f"part-{name}"))
    return None if data is None else envelope.unpack(data, Part, f"part {name} of an export to {workspace.model}")


def hand_in(commit: Commit, number: int, part: Part) -> None:
    store_part(commit.workspace, str(number), part)
    commit.lease.release()
    commit.lease.check(commit.model.catalog())


def gather(commit: Commit) -> Part:
    pending = commit.lease.pending
    whole, missing = Part(), []
    for number in range(pending.parts):
        if part := load_part(commit.workspace, str(number)):
            whole.extend(part)
        else:
            missing.append(number)
    if missing:
        raise CheckpointError(
            f"the job {pending.work!r} lacks {len(missing)} of its {pending.parts} parts: "
            f"part {', '.join(map(str, missing[:50]))}. Write what is missing, then commit again"
        )
    return whole
