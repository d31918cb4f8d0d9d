"""Recognizes the AWS SDK's failures that are caused by credentials, for both the store and `s3://` sources."""

from botocore import exceptions

from modelyard.core.redaction import describe

KEYS_FIX = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_RENEWAL_FIX = "Log in again, as with `aws sso login`, or renew the keys and AWS_SESSION_TOKEN."
_MISSING = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_EXPIRED = (
    exceptions.SSOError,
    exceptions.LoginError,
    exceptions.TokenRetrievalError,
    exceptions.CredentialRetrievalError,
)
# S3 sends these with HTTP 400. The last two come from STS, when a role is assumed.
_EXPIRED_CODES = {
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
    *("ExpiredTokenException", "InvalidIdentityToken"),
}


def credentials_fault(error: Exception, subject: str) -> str | None:
    """What is wrong with the credentials and how to fix it, if they are the cause of `error`."""
    if isinstance(error, _MISSING):
        return f"There are no credentials for {subject}. {KEYS_FIX}"
    code = error.response["Error"].get("Code") if isinstance(error, exceptions.ClientError) else None
    if isinstance(error, _EXPIRED) or code in _EXPIRED_CODES:
        cause = code or describe(error)
        return f"The credentials for {subject} have expired or are not valid ({cause}). {_RENEWAL_FIX}"
    return None
