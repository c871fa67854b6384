from typing import Any, final

import numpy as np
from numpy.typing import NDArray

COMBINERS: tuple[str, ...]

@final
class Decoder:
    @staticmethod
    def floats(width: int, dtype: np.dtype[Any]) -> Decoder: ...
    @staticmethod
    def scaled(width: int) -> Decoder: ...
    @staticmethod
    def affine(width: int, bits: int, scale_bytes: int) -> Decoder: ...
    def __call__(self, values: NDArray[np.uint8]) -> NDArray[np.float32]: ...

def pool(
    rows: NDArray[Any],
    combiner: str,
    lengths: NDArray[Any],
    weights: NDArray[Any] | None,
    counted: NDArray[np.bool_] | None,
    narrow: bool,
) -> NDArray[Any]: ...
def score(rows: NDArray[Any], partners: NDArray[Any], cosine: bool, narrow: bool) -> NDArray[Any]: ...
