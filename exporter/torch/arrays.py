"""Between NumPy's arrays and PyTorch's tensors, which share no bfloat16 or float8."""

import numpy as np
import torch

from kvexport.dtypes import Array, dtype_named
from kvexport.snapshots.info import TensorInfo


def as_tensor(array: Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It may share the array's memory."""
    if array.dtype.type.__module__ != "numpy":
        array = array.astype("float32")
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor if tensor.dtype is dtype and device.type == "cpu" else tensor.to(device, dtype)


def as_array(tensor: torch.Tensor, dtype: str) -> Array:
    """It may share the tensor's memory."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array.astype(dtype_named(dtype), copy=False)


def is_stored_as(values: Array, stored: Array, info: TensorInfo) -> Array:
    """For each row, whether storing it could have given the stored one, in the entry's precision."""
    with np.errstate(all="ignore"):
        if info.stored_dtype != info.dtype and info.stored_dtype.startswith("int"):
            ours, steps = values.astype("float32"), 2 ** int(info.stored_dtype.removeprefix("int")) - 1
            is_close = np.abs(ours - stored) <= 2 * np.abs(ours).max(-1, keepdims=True, initial=0) / steps
        else:
            ours, theirs = (one.astype(dtype_named(info.stored_dtype), copy=False) for one in (values, stored))
            is_close = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return np.asarray(is_close.all(-1))
