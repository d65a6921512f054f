"""Readers for user-supplied files."""
