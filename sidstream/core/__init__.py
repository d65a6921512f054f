"""The algorithms, on in-memory arrays. No I/O, clock or global randomness."""
