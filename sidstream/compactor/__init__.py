"""`sidstream compact`: rebuilds the hierarchy as a new version, and merges segment files."""
