"""Users' interactions with items, and the collaborative embeddings that follow from them."""
