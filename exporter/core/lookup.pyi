from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, final, type_check_only

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvexport.core.stacks import Stack
from kvexport.core.vectors import Decoder

@type_check_only
class Entry(Protocol):
    @property
    def stack(self) -> Stack: ...
    def damaged(self, how: str) -> Exception: ...

@final
class Table:
    def __new__(
        cls,
        dtype: DTypeLike,
        width: int,
        decoder: Decoder | None = None,
        *,
        hidden: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        keyed: Entry | None = None,
        by_code: bool = False,
        vocabulary: Entry | None = None,
        fallback: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        matrix: Entry | None = None,
        rows: int = 0,
        group: int = 1,
        blank: bytes = b"",
    ) -> Table: ...

def look_up(
    queries: Iterable[tuple[Table, NDArray[Any], bool]],
    fetch: Callable[[list[tuple[Any, int, Sequence[bytes]]]], Iterable[bytes | None]],
) -> list[tuple[NDArray[Any], NDArray[Any]]]: ...
def plain_integers(keys: list[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None: ...
