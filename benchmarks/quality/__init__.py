"""The paper's Table 1: SIDs by each method, scored by one recommender. See docs/quality.md."""
