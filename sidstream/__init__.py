"""Unique, stable, hierarchical Semantic IDs for a live catalog."""

lazy from sidstream.client.client import Client
lazy from sidstream.client.estimator import SemanticIds
lazy from sidstream.client.filters.subset import Subset
lazy from sidstream.client.producer import Producer
lazy from sidstream.client.ranking.ranker import Ranker
lazy from sidstream.client.replica import Replica
lazy from sidstream.client.trie.trie import Trie
lazy from sidstream.client.version import Resolution, Version
lazy from sidstream.serde.sid import StandIn

__all__ = [
    "Client",
    "Producer",
    "Ranker",
    "Replica",
    "Resolution",
    "SemanticIds",
    "StandIn",
    "Subset",
    "Trie",
    "Version",
]
