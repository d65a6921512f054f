"""A small generative recommender that scores a set of SIDs. All modules but `options` need PyTorch."""
