"""Serialization and deserialization of Kafka records, and validation of item ids and vectors."""
