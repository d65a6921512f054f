"""Persistent state: Redis keys and scripts, the lease, segment files and manifests."""
