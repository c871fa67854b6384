from collections.abc import Callable

from kvexport.core.strings import Strings

class ProtocolError(Exception): ...

def read_arrays(count: int, read_into: Callable[[memoryview], int]) -> list[Strings | bytes]: ...
