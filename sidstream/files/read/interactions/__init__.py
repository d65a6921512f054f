"""Readers for user-item interaction logs."""
