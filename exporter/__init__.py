"""Export checkpoints to LMDB, RocksDB or Redis, and look their embeddings up."""
