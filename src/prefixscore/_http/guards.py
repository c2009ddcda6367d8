"""What a request must pass before any work is done for it."""

import asyncio
import codecs
import secrets
from typing import Any

import pyarrow as pa
from fastapi import HTTPException, Request
from pydantic_core import from_json

from prefixscore._http.options import RequestLimits

_SECONDS_FOR_A_BODY = 60
_COMPRESSIONS = ("gzip", "zstd")  # typesafe-sdk sends zstd whenever it is able to


def check_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key is None or (
        scheme.lower() == "bearer"
        and secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
    ):
        return
    message = "wrong or missing API key: send the header 'Authorization: Bearer KEY'"
    raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, limits: RequestLimits) -> bytes:
    """The body, decompressed. Reading stops as soon as it is known to be too large."""
    declared = request.headers.get("content-length", "")
    _check_length(int(declared) if declared.isdecimal() else 0, limits)
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                _check_length(len(body) + len(chunk), limits)
                body += chunk
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {_SECONDS_FOR_A_BODY} s") from None
    encoding = request.headers.get("content-encoding", "identity").lower()
    plain = bytes(body) if encoding == "identity" else _decompress(bytes(body), encoding, limits)
    return plain.removeprefix(codecs.BOM_UTF8)  # PowerShell saves files with one


def parse_body(body: bytes, limits: RequestLimits) -> dict[str, Any]:
    """Stricter than `json`, which lets in NaN and half surrogates that no reply could echo."""
    too_deep = f"the body is nested more than {limits.max_json_depth} deep (--max-json-depth)"
    try:
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        message = too_deep if "recursion" in str(error) else f"the body is not valid JSON: {error}"
        raise HTTPException(400, message) from None
    if not isinstance(document, dict):
        raise HTTPException(400, "the body must be a JSON object")
    level: list[Any] = [document]
    for _ in range(limits.max_json_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return document
    raise HTTPException(400, too_deep)


def _check_length(length: int, limits: RequestLimits) -> None:
    if length > limits.body_bytes:
        raise HTTPException(413, f"the body is over {limits.max_body_mb:g} MiB (--max-body-mb)")


def _decompress(body: bytes, encoding: str, limits: RequestLimits) -> bytes:
    if encoding not in _COMPRESSIONS:
        raise HTTPException(400, f"Content-Encoding must be {' or '.join(_COMPRESSIONS)}")
    try:
        body = pa.CompressedInputStream(pa.BufferReader(body), encoding).read(limits.body_bytes + 1)
    except OSError:
        raise HTTPException(400, f"the body is not valid {encoding}") from None
    _check_length(len(body), limits)
    return body
