"""Prints a curl line that reads from the last export to $KVEXPORT_STORE, for `make run`.

python examples/curl_line.py http://127.0.0.1:8000
"""

import os
import shlex
import sys
from itertools import islice
from urllib.parse import quote, urlencode

import kvexport


def route(snapshot):
    """A few rows of the largest table, or else the smallest tensor."""
    if tables := [table for table in snapshot.tables.values() if table.rows]:
        name = max(tables, key=lambda table: table.rows).name
        keys = list(islice((key for keys, _ in snapshot.scan(name) for key in keys.tolist()), 2))
        return f"/tables/{quote(name, safe='')}?{urlencode({'key': keys}, doseq=True)}"
    if snapshot.tensors:
        return f"/tensors/{quote(min(snapshot.tensors.values(), key=lambda tensor: tensor.nbytes).name, safe='')}"
    return ""


def main(server):
    with kvexport.open_store() as store:
        newest = max(store.models(), key=lambda model: store.history(model).versions[-1].created)
        url = f"{server}/v1/models/{newest}{route(store.snapshot(newest))}"
    key = ' -H "Authorization: Bearer ${KVEXPORT_API_KEYS%%,*}"' if os.environ.get("KVEXPORT_API_KEYS") else ""
    print(f"\nOpen {server}/ in a browser, or try this in another terminal:\n\n  curl {shlex.quote(url)}{key}\n")


if __name__ == "__main__":
    main(sys.argv[1])
