"""A bucket's URL, and a filesystem for it that waits out throttling and brief outages."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from pyarrow import fs as pafs

# An S3 secret may hold a slash. Any other ? than one before `name=` is a glob's.
_URL = re.compile(
    r"([a-z][a-z0-9+]*)://((?<=s3://)[^/:@]*:[^@]*@(?![^/]*@)|[^/]*@)?(.*?)(?:\?(\w+=[^?]*))?"
)
# The waits start at 50 ms and double, so these last for 100 s. Arrow's "standard" strategy would
# not do for a long job: it has a quota of 100 retries, which Arrow never refills.
_S3_RETRIES, _GCS_SECONDS = 12, 100
_ONLY_IN_A_URL = {"tls_verify_certificates", "tls_ca_dir_path", "smart_defaults"}


@dataclass(frozen=True)
class Url:
    """As text, it has neither its credentials nor its settings."""

    scheme: str
    path: str
    credentials: str = field(repr=False)
    settings: dict[str, str]

    @staticmethod
    def parse(text: str) -> "Url | None":
        if not (found := _URL.fullmatch(text)):
            return None
        scheme, credentials, path, query = found.groups("")
        return Url(scheme, path, credentials.removesuffix("@"), dict(parse_qsl(query)))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def open(self) -> tuple[pafs.FileSystem, str]:
        """Its filesystem, and its path there."""
        credentials, settings = self.credentials, self.settings
        if self.scheme == "s3":
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            if endpoint:  # or Arrow would ask AWS for the region
                settings = {"endpoint_override": endpoint} | settings
            settings = {"allow_delayed_open": "true"} | settings  # a small file is one request
        elif self.scheme in ("gs", "gcs"):
            settings = {"retry_limit_seconds": str(_GCS_SECONDS)} | settings
            if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
                scheme, _, host = emulator.rstrip("/").rpartition("://")
                settings = {"endpoint_override": host, "scheme": scheme or "http"} | settings
                credentials = "anonymous"
        user = f"{quote(credentials, ':%')}@" if credentials else ""
        uri = f"{self.scheme}://{user}{quote(self.path.rstrip('/'), ':/')}?{urlencode(settings)}"
        fs, path = pafs.FileSystem.from_uri(uri)
        if self.scheme == "s3" and not _ONLY_IN_A_URL & settings.keys():
            fs = _PatientS3(*fs.__reduce__()[1])
        return fs, path


class _PatientS3(pafs.S3FileSystem):
    """Arrow takes a strategy of retries neither from a URL nor from a pickle."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(**options, retry_strategy=pafs.AwsDefaultS3RetryStrategy(_S3_RETRIES))

    def __reduce__(self) -> tuple[Any, ...]:
        return _PatientS3, super().__reduce__()[1]
