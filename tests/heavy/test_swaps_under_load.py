import pytest

from tests.server.load import check_swaps_under_load


@pytest.mark.heavy
def test_a_minute_of_load_with_a_new_version_every_five_seconds(store_url):
    print(check_swaps_under_load(store_url, 12, 5), "replies, all right")
