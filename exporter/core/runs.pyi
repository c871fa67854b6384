from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

__pyx_capi__: dict[str, object]

@disjoint_base
class Run:
    @property
    def guards(self) -> tuple[Any, ...]: ...

class Memory(Run):
    def __init__(self, codes: NDArray[Any], values: NDArray[Any], value_bytes: int) -> None: ...

class Slabs(Run):
    def __init__(
        self,
        code_bytes: int,
        value_bytes: int,
        seed: int,
        stride: int,
        slabs: list[tuple[memoryview, Any, bytes, int, int]],
    ) -> None: ...
    def place(self, number: int, position: int) -> int: ...
    def copy(self, number: int, start: int, codes: NDArray[Any], values: NDArray[Any]) -> None: ...

class Pages(Run):
    def __init__(
        self, code_bytes: int, value_bytes: int, seed: int, pages: int, buckets: list[tuple[Any, int]]
    ) -> None: ...
    def records_end(self, page: bytes | None, number: int) -> int: ...

class Rows(Run):
    def __init__(self, code_bytes: int, value_bytes: int, buckets: list[tuple[Any, int]]) -> None: ...

@disjoint_base
class HotRows:
    def __new__(cls, value_bytes: int, room: int) -> HotRows: ...
    @property
    def nbytes(self) -> int: ...
    def resize(self, room: int) -> None: ...

class Cached(Run):
    def __new__(cls, run: Run, hot: HotRows) -> Cached: ...
