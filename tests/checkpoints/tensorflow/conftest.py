import pytest


@pytest.fixture(params=["one block", "many blocks"])
def any_block_size(request, monkeypatch):
    """Makes small tensors take the paths that large ones take."""
    if request.param == "many blocks":
        for module in ("arrays", "tensorflow.deeprec_ssd"):
            monkeypatch.setattr(f"kvexport.checkpoints.{module}.BLOCK_BYTES", 100)
        monkeypatch.setattr("kvexport.checkpoints.tensorflow.strings.CHUNK_BYTES", 8)
        monkeypatch.setattr("kvexport.checkpoints.tensorflow.lookup.SEARCH_BYTES", 100)
