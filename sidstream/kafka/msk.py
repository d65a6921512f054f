"""Sign OAUTHBEARER tokens for Amazon MSK's IAM authentication."""

from typing import Any

from sidstream.errors import Unavailable
from sidstream.extras import require_extra

with require_extra("msk"):
    from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token_from_credentials_provider
    from botocore.credentials import CredentialProvider, RefreshableCredentials
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

# An assumed role's session name is part of the Kafka principal, and a broker rejects a re-authentication that
# changes the principal. botocore's default name contains the current time.
_DEFAULT_SESSION_NAME = "sidstream"


class MskSigner(CredentialProvider):  # type: ignore[misc]
    """Signs with the default AWS credential chain, under a fixed role session name."""

    def __init__(self, region: str) -> None:
        super().__init__()
        self._region = region
        self._credentials: Any = None

    def sign_token(self) -> str:
        """Return a new token.

        Raises:
            Unavailable: if there are no credentials, or they cannot be refreshed.
        """
        try:
            return generate_auth_token_from_credentials_provider(self._region, self)[0]
        except (BotoCoreError, ClientError, OSError, ValueError) as error:
            raise Unavailable(f"cannot sign in to Amazon MSK: {error}") from None

    def load(self) -> Any:
        """Return current credentials. Temporary ones refresh themselves; static ones may have been rotated."""
        if not isinstance(self._credentials, RefreshableCredentials):
            session = Session()
            profiles = session.full_config["profiles"]
            profiles.setdefault("default", {})
            for profile in profiles.values():
                # For a web identity, AWS_ROLE_SESSION_NAME takes precedence over this.
                profile.setdefault("role_session_name", _DEFAULT_SESSION_NAME)
            self._credentials = session.get_credentials()
        if self._credentials is None:
            raise ValueError("no AWS credentials were found")
        return self._credentials.get_frozen_credentials()
