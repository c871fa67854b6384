import pytest

from kvexport.streams import catch_up, planner, upkeep


@pytest.fixture(params=["in batches", "compacted", "as ordinary deltas"])
def storing(request, monkeypatch):
    if request.param == "compacted":
        monkeypatch.setattr(upkeep, "COMPACT_BATCHES", 1)
        monkeypatch.setattr(catch_up, "LAST_ROUND_BYTES", 0)
    if request.param == "as ordinary deltas":
        monkeypatch.setattr(planner, "MAX_BATCH_BYTES", 0)
