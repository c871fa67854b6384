"""The record of label moves."""

import getpass

from click.testing import CliRunner

from kvexport.cli import main
from kvexport.versions.events import MAX_EVENTS
from tests.support.tables import random_table, write_table

KEYS, ROWS = random_table(3)


def test_each_move_is_recorded_with_its_command(store, store_url):
    write_table(store, KEYS, ROWS, label="first")
    write_table(store, KEYS, -ROWS, stage=True)
    store.promote("m", 2)
    with store.stream("m", interval=600) as stream:
        for step in range(3):
            stream.add_rows("t", KEYS, step * ROWS, step=step)
            stream.flush()
        store.rollback("m", hold=True)
        stream.add_rows("t", KEYS, ROWS, step=9)
    store.resume("m")
    store.unlabel("m", "first")
    events = store.history("m").events
    assert [(event.command, event.label, event.old, event.new) for event in events] == [
        ("export", "first", None, 1),
        ("export", "live", None, 1),
        ("promote", "live", 1, 2),
        ("stream", "live", 2, 5),
        ("rollback --hold", "live", 5, 4),
        ("resume", "live", 4, 6),
        ("unlabel", "first", 1, None),
    ]
    line = CliRunner().invoke(main, ["events", "m", "--store", store_url]).output.splitlines()[5]
    assert line.split()[2:] == ["rollback", "--hold", "live", "5", "4", events[0].by]
    assert events[0].by.startswith(f"{getpass.getuser()}@")


def test_only_the_last_are_kept(lmdb):
    write_table(lmdb, KEYS, ROWS)
    for number in range(MAX_EVENTS):
        lmdb.promote("m", 1, f"l{number}")
    assert [event.label for event in lmdb.history("m").events] == [f"l{number}" for number in range(MAX_EVENTS)]
