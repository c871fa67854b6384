from typing import final

from typing_extensions import disjoint_base

__pyx_capi__: dict[str, object]

class LayerError(Exception): ...

@final
class Buffer: ...

@disjoint_base
class Guard:
    readers: int
    admitted: bool
    cold: bool
    def admit(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
