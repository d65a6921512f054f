"""The SID trie, for constrained decoding."""
