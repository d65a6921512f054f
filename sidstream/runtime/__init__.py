"""Process infrastructure that the services share: backends, worker threads and memory management."""
