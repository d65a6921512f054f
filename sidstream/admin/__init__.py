"""One-shot operations, such as load, backup, status and verify."""
