import numpy as np
from numpy.typing import NDArray

def fingerprints(texts: list[bytes]) -> NDArray[np.uint64]: ...
