"""`sidstream serve`: a read-only HTTP service on replicas."""
