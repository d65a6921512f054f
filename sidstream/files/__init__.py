"""Readers for user-supplied files, exporters, and translation of history files."""
