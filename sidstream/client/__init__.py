"""The public Python API. A lookup imports neither Kafka nor NumPy."""
