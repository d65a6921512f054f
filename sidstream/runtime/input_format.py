"""The input topic's format, from the settings."""

from dataclasses import fields

from sidstream.serde.input.format import InputFormat
from sidstream.settings import Settings
lazy from sidstream.kafka.registry import SchemaRegistry


def create_input_format(settings: Settings, dimension: int | None = None) -> InputFormat:
    """Reuse the result, since it caches fetched schemas. A known `dimension` speeds up Avro decoding."""
    options = settings.input.model_dump(include={field.name for field in fields(InputFormat)})
    if settings.input.registry_url is None:
        return InputFormat(**options)

    registry = SchemaRegistry(
        settings.input, settings.get_topic("embeddings"), dimension, settings.kafka.timeout_seconds
    )
    return InputFormat(**options, get_schema_reader=registry.get_schema_reader)
