"""The preflight check of `sidstream send`."""

from contextlib import closing

from sidstream.errors import InvalidInput, NoSuchIndex, Unavailable
from sidstream.kafka import open_broker
from sidstream.serde.attributes import AttributeSchema, merge_attribute_schemas
from sidstream.settings import Settings
from sidstream.storage.connection import RedisConnection
from sidstream.storage.redis_store import IndexHeader, RedisStore


def read_destination(settings: Settings) -> IndexHeader | str:
    """Return the header of the index that records would go to, or the reason why it cannot be read.

    A producer need not have access to Redis.

    Raises:
        NoSuchIndex: if there is neither an index nor an input topic.
        InvalidInput: if `index.model` is not the index's model.
    """
    name = settings.index.name
    model = settings.index.model
    try:
        with closing(RedisConnection.from_settings(settings.redis)) as connection:
            header = RedisStore(connection, name).find_header()
    except Unavailable as error:
        return str(error)
    if header is None:
        cause = f"Redis at {connection.address} has no index {name!r}"
        topic = settings.get_topic("embeddings")
        with closing(open_broker(settings.kafka)) as broker:
            if broker.describe_topic(topic) is None:
                raise NoSuchIndex(
                    f"{cause}, and Kafka has no topic {topic}; check index.name, or add --no-check to send "
                    "before the index is created"
                )
        return cause
    if model and header.spec.model not in (None, model):
        raise InvalidInput(f"setting index.model is {model!r}, but index {name!r} uses {header.spec.model!r}")
    return header


def resolve_attribute_schema(settings: Settings, header: IndexHeader | None) -> AttributeSchema:
    """Return the attributes that records may name: those of the index, and those of `index.attributes`.

    Raises:
        InvalidInput: if a type differs, or the running writer would reject an attribute as undeclared.
    """
    if header is None:
        return settings.index.attributes
    schema = merge_attribute_schemas(header.attribute_schema, settings.index.attributes)
    if header.leader and (new_names := [name for name in schema if name not in header.attribute_schema]):
        raise InvalidInput(
            f"index.attributes declares {new_names[0]!r}, but the running writer does not; "
            "restart `sidstream run` with this setting first"
        )
    return schema
