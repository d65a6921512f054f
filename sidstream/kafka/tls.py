"""The certificate verification policy of the Kafka, OAuth and Schema Registry clients."""

import ssl


def allow_private_ca(context: ssl.SSLContext) -> ssl.SSLContext:
    """Make `context` accept the CAs that librdkafka, curl and Java accept, and return it.

    Python's default `VERIFY_X509_STRICT` rejects a CA without a keyUsage extension, such as one from plain
    `openssl req -x509`. The chain, the validity period and the host name are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
