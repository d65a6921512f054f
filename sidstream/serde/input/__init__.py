"""Parsers for an input record's key, headers, fields and vector, in each supported encoding."""
