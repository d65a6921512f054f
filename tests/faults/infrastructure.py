"""The servers of a fault run. The indexes of all its seeds share Kafka and S3."""

from contextlib import ExitStack

from tests.faults.network import ProxiedKafka


class Infrastructure(ExitStack):
    def __init__(self, directory, brokers=1, s3=False, one_address=False):
        super().__init__()
        self.features = get_features(brokers, s3, one_address)
        self.one_address = one_address
        self.s3 = None
        if s3:
            # moto takes a second to import.
            from tests.s3 import S3Server

            self.s3 = self.enter_context(S3Server())
        self.kafka = self.enter_context(ProxiedKafka(directory, brokers))


def get_features(brokers=1, s3=False, one_address=False):
    """Return the values of `Fault.requires` that this configuration satisfies."""
    return {
        None,
        {1: "one broker", 3: "three brokers"}[brokers],
        "S3" if s3 else "local storage",
        "one address" if one_address else "Sentinel",
    }
