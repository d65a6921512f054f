"""Clustering and nearest-neighbor algorithms on arrays, with no knowledge of SIDs."""
