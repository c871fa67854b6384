"""Keeping threads busy beside a test."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(*actions):
    """Each action is repeated by a thread of its own while the block runs."""
    stop = threading.Event()

    def repeat(action):
        action()
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
        for future in running:
            future.result()
