from collections.abc import Callable, Iterable
from typing import Any, final

from numpy.typing import NDArray

from kvexport.core.runs import Run

@final
class Index:
    def __init__(self, code_bytes: int, changes: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> None: ...

@final
class Stack:
    def __init__(
        self,
        code_bytes: int,
        value_bytes: int,
        base: Run | None,
        overlays: list[tuple[Index, list[Run]]],
        on_read: Callable[[int, int], None] | None = None,
    ) -> None: ...
    @property
    def guards(self) -> tuple[Any, ...]: ...
