"""Convert kafka-python's errors into messages that name the cause and the setting to check."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kafka import errors

from sidstream.errors import Unavailable


@contextmanager
def translate_errors(address: str, action: str) -> Iterator[None]:
    """Re-raise Kafka and socket errors as `Unavailable`."""
    try:
        yield
    except (errors.KafkaError, OSError) as error:
        causes = {
            errors.KafkaTimeoutError: "the request timed out",
            errors.NodeNotReadyError: "no broker is reachable",
        }
        cause = causes.get(type(error), error)
        raise Unavailable(f"cannot use Kafka at {address} to {action}: {cause}") from None


def raise_for_error_code(error_code: int) -> None:
    if error_code:
        raise errors.for_code(error_code)()


def describe_rejection(config: Mapping[str, Any], message: str, during_sasl: bool) -> str:
    """Explain why a reachable broker closed a new connection.

    Args:
        config: kafka-python's client configuration.
        message: The connection error. It often lacks the broker's reason, since the broker disconnects at once.
        during_sasl: Whether the connection had reached the SASL exchange.
    """
    protocol = config["security_protocol"]
    if "CERTIFICATE_VERIFY_FAILED" in message:
        return f"the broker's certificate is not trusted ({message}); check kafka.ssl_cafile"
    if during_sasl and (user := config["sasl_plain_username"]):
        return (
            f"the broker refused the {config['sasl_mechanism']} login of {user!r} ({message}); "
            "check kafka.sasl_password and sasl_mechanism"
        )
    if during_sasl:
        return f"the broker refused the token ({message}); check its issuer, audience and expiry"
    if protocol.endswith("SSL"):
        return (
            f"the broker closed the TLS connection ({message}); it may expect a client certificate that it "
            f"trusts (kafka.ssl_certfile), or another kafka.security_protocol than {protocol}"
        )
    return f"the broker disconnected ({message}); it may expect TLS or SASL, but kafka.security_protocol is {protocol}"
