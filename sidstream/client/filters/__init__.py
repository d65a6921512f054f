"""Request filters, which apply to both decoding and ranking."""
