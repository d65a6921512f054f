"""Bearer tokens for SASL OAUTHBEARER: from an OAuth 2 server, from a file, or signed for Amazon MSK."""

import base64
import math
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote_plus, unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec
from kafka.net.sasl.oauth import AbstractTokenProvider

from sidstream.errors import Unavailable
from sidstream.kafka.tls import allow_private_ca
from sidstream.settings import KafkaSettings
lazy from sidstream.kafka.msk import MskSigner


class _Token(NamedTuple):
    value: str
    # 0 for a token that must be fetched again at each login.
    lifetime_seconds: float = 0


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 0


class _JwtClaims(msgspec.Struct):
    exp: float


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches one token for all of a client's connections, and refreshes it at half of its lifetime."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._fetch_token = _select_token_source(settings)
        self._extensions = dict(pair.split("=", 1) for pair in settings.sasl_extensions)
        self._lock = threading.Lock()
        self._token = ""
        self._refresh_at = -math.inf
        self._expires_at = -math.inf

    def token(self) -> str:
        """Return a valid token. After a failed refresh that is the cached one, until it expires.

        Raises:
            Unavailable: if the refresh fails and no cached token is valid.
        """
        with self._lock:
            if (now := time.monotonic()) >= self._refresh_at:
                try:
                    self._token, lifetime_seconds = self._fetch_token()
                    self._expires_at = now + lifetime_seconds
                except Unavailable:
                    if (now := time.monotonic()) >= self._expires_at:
                        raise
                # This also spaces out the retries, so that not every login waits for a failing endpoint.
                self._refresh_at = (now + self._expires_at) / 2
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions


def _select_token_source(settings: KafkaSettings) -> Callable[[], _Token]:
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        signer = MskSigner(str(settings.aws_region))
        # Signed at each login, since temporary credentials may expire before the token does.
        return lambda: _Token(signer.sign_token())
    url = urlsplit(str(settings.sasl_token_url))
    if url.scheme == "file":
        return partial(_read_token_file, Path(unquote(url.path)))
    return partial(_request_token, settings)


def _read_token_file(path: Path) -> _Token:
    """Read the file at each login, since another program rotates it."""
    try:
        return _Token(path.read_text("ascii").strip())
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a token"
        raise Unavailable(f"cannot read {path} (kafka.sasl_token_url): {cause}") from None


def _request_token(settings: KafkaSettings) -> _Token:
    """Run OAuth 2's client credentials grant, trusting the system's CAs and `settings.ssl_cafile`."""
    secret = settings.sasl_password.get_secret_value() if settings.sasl_password else ""
    scope = {"scope": settings.sasl_scope} if settings.sasl_scope else {}
    request = Request(str(settings.sasl_token_url), urlencode({"grant_type": "client_credentials", **scope}).encode())
    login = f"{quote_plus(str(settings.sasl_username))}:{quote_plus(secret)}"
    # A redirect must not send the secret to another server.
    request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    try:
        context = allow_private_ca(ssl.create_default_context())
        if settings.ssl_cafile:
            context.load_verify_locations(settings.ssl_cafile)
        with urlopen(request, timeout=settings.timeout_seconds, context=context) as response:
            grant = msgspec.json.decode(response.read(), type=_TokenResponse, strict=False)
        return _Token(grant.access_token, grant.expires_in or _get_jwt_lifetime(grant.access_token))
    except HTTPError as error:
        # The response body is omitted, since it may echo the secret.
        cause = f"HTTP {error.code}"
        if error.code < 500:
            cause += "; check kafka.sasl_token_url, sasl_username, sasl_password and sasl_scope"
    except HTTPException, msgspec.DecodeError:
        cause = "its response holds no access_token; check kafka.sasl_token_url"
    except OSError as error:
        cause = str(error)
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause += "; check that its CA is in kafka.ssl_cafile"
    raise Unavailable(f"cannot get a token for Kafka from {request.host}: {cause}")


def _get_jwt_lifetime(token: str) -> float:
    """Return the seconds until the token's `exp` claim, or 0 if it is not a JWT with that claim."""
    try:
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return msgspec.json.decode(payload, type=_JwtClaims).exp - time.time()
    except IndexError, ValueError, msgspec.DecodeError:
        return 0
