"""The memory tier. It holds layers, which never change, so it is never stale and versions share what it holds."""

import os
import threading

# Guards all that the tier changes, and is never held while the store is read. A fork waits for it, so that the child
# does not inherit a taken lock.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
