"""The compiled loops of lookups and exports. They do no I/O, and trust neither stored bytes nor requests."""
