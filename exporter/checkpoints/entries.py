"""What readers share: telling training state by name, and doubting one tensor."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, Slice, Stream, Tensor
from kvexport.checkpoints.files import Location
from kvexport.dtypes import is_float
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import Finding, refusal, to_paste

STEP_NAMES = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "num_updates")
OPTIMIZER_NAME = re.compile(
    r"""(^|[./])(
        (\w*_)?optim(i[sz]er)?s?(_?\d+|_[a-z]|_weights|(_?states?)?(_?dicts?)?)[./]  # optimizer_state_dict.
      | opt[./](state|param_groups|vars)[./] | opt_state[./]
      | (exp_avg|(max_)?exp_avg_sq|momentum_buffer|momentum[12])$                    # Slots, wherever they are.
    )""",
    re.VERBOSE | re.IGNORECASE,
)
OTHER_LAYER = re.compile(r"kernel|dense|linear|mlp|attention|lstm|gru|rnn|normalization")

Read = TypeVar("Read")


def is_optimizer_state(name: str) -> bool:
    return OPTIMIZER_NAME.search(name) is not None


@dataclass(frozen=True)
class Unreadable:
    """Something that holds values which cannot be exported."""

    name: str
    reason: str  # Follows the name: "is a sparse tensor; save it with to_dense()".
    optimizer: bool = False

    @classmethod
    def from_error(cls, name: str, error: CheckpointError, optimizer: bool) -> "Unreadable":
        if isinstance(error, UnreachableError):  # That is no fault of the entry's, and may pass.
            raise error
        return cls(name, f"has a fault. {error}", optimizer)


def or_unreadable(name: str, optimizer: bool, read: Callable[..., Read], *arguments: object) -> Read | Unreadable:
    """Damage in one entry fails only the exports that take that entry."""
    try:
        return read(*arguments)
    except CheckpointError as error:
        return Unreadable.from_error(name, error, optimizer)


def checkpoint_of(
    format: str,
    found: Sequence[SavedEntry | Unreadable],
    files: Sequence[Location],
    step: int | None = None,
    findings: Iterable[Finding] = (),
) -> Checkpoint:
    """What is unreadable becomes an entry that refuses an export, unless that leaves it out."""
    checkpoint = Checkpoint(format, [], files, step, findings=list(findings))
    checkpoint.entries = [
        refused(checkpoint, Tensor(item.name, np.dtype(np.uint8), (), [], item.optimizer), item.reason)
        if isinstance(item, Unreadable)
        else item
        for item in found
    ]
    for name, uses in Counter(item.name for item in found).most_common(1):
        if uses > 1:
            raise CheckpointError(f"{files[0]} holds two things that are both named {name!r}; rename one")
    return checkpoint


def refused(checkpoint: Checkpoint, tensor: Tensor, reason: str) -> Tensor:
    """Reports the reason, which follows the name, and gives a tensor in its place that cannot be read."""
    message = (
        f"{checkpoint.files[0]}: {tensor.name!r} {reason}. Or leave it out with {to_paste('--exclude', tensor.name)}"
    )

    def read() -> Iterator[Slice]:
        raise CheckpointError(message)

    checkpoint.findings.append(refusal(message, tensor.name))
    stream = Stream(tensor.shape[0] if tensor.shape else 1, read)
    return replace(tensor, streams=[stream], same_as=None, refusal=f"it {reason}")


def not_followed(checkpoint: Checkpoint, mapping: str, reason: object, matrix: Tensor | None = None) -> None:
    """Asks how to look up a matrix whose ids the model maps to rows in a way that cannot be repeated here.

    Where it is not clear which matrix that is, every one that could be is asked about.
    """
    matrices = [entry for entry in checkpoint.entries if isinstance(entry, Tensor) and len(entry.shape) == 2]
    possible = (one for one in matrices if is_float(one.dtype) and one.embedding is not False and not one.optimizer)
    for one in [matrix] if matrix else possible:
        if not (matrix or one.embedding) and OTHER_LAYER.search(f"{one.name} {one.short_name}"):
            continue
        name = one.short_name or one.name
        text = (
            f"{mapping} {'maps' if matrix else 'may map'} ids to the rows of {name!r}, and cannot be followed: "
            f"{reason}. Give the ids with {to_paste('--keys', f'{name}=FILE')}, or if callers send row numbers, "
            f"pass {to_paste('--by-row', name)}"
        )
        if (finding := refusal(text, one.name, unless_keyed=True)) not in checkpoint.findings:
            checkpoint.findings.append(finding)
