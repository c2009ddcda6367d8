"""Telling a store's refusal from its other errors, and saying where credentials come from."""

import re

from prefixscore._errors import UsageError

_DENIED = re.compile(
    # S3, Google Cloud Storage, and the Hub
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)|HTTP status 40[13]"
    r"|ExpiredToken|InvalidToken"
    r"|\((PERMISSION_DENIED|UNAUTHENTICATED)|Could not create a OAuth2 access token"
    r"|\b40[13] (Client Error|Forbidden)|\(repository not found\)"
)
_GOOGLE = (
    "a service account or GOOGLE_APPLICATION_CREDENTIALS; a public bucket is gs://anonymous@..."
)
_CREDENTIALS = {
    "s3": "an instance's role, ~/.aws/credentials, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": _GOOGLE,
    "gcs": _GOOGLE,
    "hf": "`hf auth login` or HF_TOKEN",
}


class DeniedError(UsageError):
    """This process lacks the credentials for a store or a model."""


def advice_if_denied(scheme: str, error: BaseException) -> str | None:
    if scheme not in _CREDENTIALS or not _DENIED.search(str(error)):
        return None
    return (
        "access is denied. The credentials are missing, have expired or do not allow it. "
        f"They come from {_CREDENTIALS[scheme]}"
    )
