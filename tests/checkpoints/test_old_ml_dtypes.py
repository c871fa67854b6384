import json

import ml_dtypes
import numpy as np
import pytest

import kvexport


def test_a_type_that_the_installed_ml_dtypes_lacks_asks_for_an_upgrade(lmdb_url, tmp_path, monkeypatch):
    monkeypatch.delattr(ml_dtypes, "float8_e8m0fnu", raising=False)
    monkeypatch.delitem(np.sctypeDict, "float8_e8m0fnu", raising=False)
    header = json.dumps({"scales": {"dtype": "F8_E8M0", "shape": [2], "data_offsets": [0, 2]}}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\x7f\x80")
    with pytest.raises(kvexport.CheckpointError, match=r"need a later ml_dtypes than [\d.]+; upgrade it. Or"):
        kvexport.export(path, store=lmdb_url)
