"""The Kafka client: topic administration, producer, consumer, authentication and Schema Registry."""

lazy from sidstream.kafka.broker import Broker
lazy from sidstream.kafka.client import KafkaBroker
lazy from sidstream.settings import KafkaSettings


def open_broker(settings: KafkaSettings) -> Broker:
    return KafkaBroker(settings)
