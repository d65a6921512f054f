"""Health checks, Prometheus metrics and structured logging."""
