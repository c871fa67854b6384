"""What the tests of object storage upload."""

import io

import numpy as np

CASES = ["safetensors_sharded", "torch_views", "dcp_torchrec", "keras3_archive", "npz_mixed", "tf1_partitioned"]
CASES += ["tfra_bare_files", "deeprec_incremental", "parquet_als", "glove_text"]
MATRIX = np.arange(40_000, dtype=np.float32).reshape(-1, 4)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
