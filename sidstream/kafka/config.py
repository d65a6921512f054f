"""Convert `KafkaSettings` into kafka-python's client configuration."""

import logging
import ssl
from functools import partial
from typing import Any

from sidstream.errors import InvalidInput
from sidstream.kafka.auth import TokenProvider
from sidstream.kafka.compat import connect_client
from sidstream.kafka.tls import allow_private_ca
from sidstream.settings import KafkaSettings

# At debug level these log settings, requests, responses or signatures, which contain credentials.
_SENSITIVE_LOGGERS = (
    "kafka.admin.client",
    "kafka.net.connection",
    "kafka.protocol.parser",
    "botocore.auth",
    "botocore.endpoint",
    "botocore.parsers",
)


def build_client_config(settings: KafkaSettings) -> dict[str, Any]:
    timeout_ms = int(settings.timeout_seconds * 1000)
    config: dict[str, Any] = {
        "bootstrap_servers": list(settings.bootstrap_servers),
        "client_id": "sidstream",
        "kafka_client": partial(connect_client, set()),
        "api_version": settings.api_version or None,
        "request_timeout_ms": timeout_ms,
        "bootstrap_timeout_ms": timeout_ms,
        "reconnect_backoff_max_ms": 1000,
        "security_protocol": settings.security_protocol,
    }
    if settings.security_protocol.startswith("SASL"):
        for name in _SENSITIVE_LOGGERS:
            logging.getLogger(name).addFilter(_is_above_debug)
        config |= _get_sasl_config(settings)
    if settings.security_protocol.endswith("SSL"):
        try:
            context = allow_private_ca(ssl.create_default_context(cafile=settings.ssl_cafile))
            config["ssl_context"] = context
            if settings.ssl_certfile:
                password = settings.ssl_password.get_secret_value() if settings.ssl_password else ""
                context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
        except OSError as error:
            raise InvalidInput(
                f"cannot load kafka.ssl_cafile, ssl_certfile or ssl_keyfile, or ssl_password is wrong: {error}"
            ) from None
    return config


def _get_sasl_config(settings: KafkaSettings) -> dict[str, Any]:
    if settings.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
        return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": TokenProvider(settings)}
    return {
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": settings.sasl_username,
        "sasl_plain_password": settings.sasl_password and settings.sasl_password.get_secret_value(),
    }


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG
