"""Redis and Valkey: one node, a cluster, or a primary behind Sentinel."""
