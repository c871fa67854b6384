from collections.abc import Callable, Iterable
from typing import Any, final

from numpy.typing import NDArray

from kvexport.core.runs import Run

@final
class Index:
    def __new__(cls, code_bytes: int, changes: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> Index: ...

@final
class Stack:
    def __new__(
        cls,
        code_bytes: int,
        value_bytes: int,
        base: Run | None,
        overlays: list[tuple[Index, list[Run]]],
        on_read: Callable[[int, int], None] | None = None,
    ) -> Stack: ...
    @property
    def guards(self) -> tuple[Any, ...]: ...
