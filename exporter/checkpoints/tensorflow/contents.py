"""What the readers of each kind of table share while they sort out one checkpoint."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from kvexport.checkpoints.arrays import SavedArray
from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry
from kvexport.checkpoints.entries import Unreadable, checkpoint_of
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.dtypes import STRING, DType, KeyType, key_type_of
from kvexport.errors import CheckpointError
from kvexport.findings import Finding

Pair = tuple[SavedArray, SavedArray]  # Keys and values.


@dataclass
class Contents:
    prefix: Location
    options: ReadOptions
    variables: dict[str, Variable]  # Those that no table has taken yet.
    files: list[Location]
    findings: list[Finding]
    dropped_rows: dict[str, int] = field(default_factory=dict)
    unreadable: list[Unreadable] = field(default_factory=list)

    @contextmanager
    def setting_aside(self, table: str, *, optimizer: bool) -> Iterator[None]:
        """A fault in one table fails only the exports that take that table."""
        try:
            yield
        except CheckpointError as error:
            self.unreadable.append(Unreadable.from_error(table, error, optimizer))

    def checkpoint(self, format: str, entries: Sequence[SavedEntry], step: int | None) -> Checkpoint:
        found = checkpoint_of(format, [*self.unreadable, *entries], self.files, step, self.findings)
        return replace(found, dropped_rows=self.dropped_rows)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.variables if name.endswith(suffix)]

    def take(self, name: str) -> Variable:
        if name not in self.variables:
            raise CheckpointError(f"{self.prefix}: a table lacks its entry {name!r}. Save the checkpoint again")
        return self.variables.pop(name)

    def take_pair(self, stem: str) -> Pair:
        return self.take(f"{stem}-keys"), self.take(f"{stem}-values")

    def why_no_table(self, stem: str) -> str | None:
        values = self.variables.get(f"{stem}-values")
        return why_not_a_table(self.variables[f"{stem}-keys"], values) if values else "its values are missing"

    def require_all(self, table: str, found: Collection[int], first: int = 0, count: int = 0) -> None:
        """A table's shards are numbered from `first`. Few formats record their `count`."""
        wanted = range(first, first + max(count, len(found)))
        if (missing := next((number for number in wanted if number not in found), None)) is not None:
            raise CheckpointError(
                f"{self.prefix}: table {table!r} lacks its part {missing}; it has {sorted(found)}. "
                "Save the checkpoint again with every part"
            )


def common_layout(table: str, pairs: Sequence[Pair]) -> tuple[DType, int, KeyType]:
    """The value type, width and key type on which all the shards of a table must agree."""
    layouts = {(values.dtype, values.width, key_type_of(keys.dtype)): values for keys, values in pairs}
    if len(layouts) > 1:
        shards = " and ".join(
            f"{dim} {dtype.name} under {key_type} keys in {values.name!r}"
            for (dtype, dim, key_type), values in layouts.items()
        )
        raise CheckpointError(f"{pairs[0][1].file}: table {table!r} has rows of unequal width or type: {shards}")
    return next(iter(layouts))


def why_not_a_table(keys: SavedArray, values: SavedArray) -> str | None:
    if keys.dtype.kind not in "iuO" or not keys.shape or keys.width != 1:
        return f"its keys are not single integers or strings (their shape is {list(keys.shape)})"
    if values.dtype == STRING or not values.shape or not values.width:
        return "its values are not rows of numbers"
    return None
