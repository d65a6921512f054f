"""Ranking of cold-start items."""
