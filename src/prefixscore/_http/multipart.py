"""The multipart bodies in which typesafe-sdk sends images, as the JSON that they stand for."""

import base64
from email.message import Message
from email.parser import BytesHeaderParser

from fastapi import HTTPException
from pydantic_core import to_json

from prefixscore._http.guards import parse_body
from prefixscore._http.options import RequestLimits

_LONGEST_HEADERS = 4096


def as_json(body: bytes, content_type: str, limits: RequestLimits) -> bytes:
    """The part named `request`, with each asset's own part in it as `data_base64`."""
    parts = _parts(body, content_type, limits.max_request_images)
    if "request" not in parts:
        raise HTTPException(400, "a multipart body needs a part named request, with the JSON")
    document = parse_body(parts.pop("request"), limits)
    assets = document.get("assets")
    for asset in assets.values() if isinstance(assets, dict) else ():
        if isinstance(asset, dict) and (name := asset.pop("part", None)) is not None:
            if (data := parts.pop(str(name), None)) is None:
                raise HTTPException(400, f"assets: the part {name!r:.60} is missing, or used twice")
            asset["data_base64"] = base64.b64encode(data).decode()
    if parts:
        raise HTTPException(400, f"assets: none names the part {min(parts)!r:.60}")
    return to_json(document)


def _parts(body: bytes, content_type: str, most_images: int) -> dict[str, bytes]:
    header = Message()
    header["content-type"] = content_type
    boundary = b"\r\n--" + header.get_boundary("").encode()
    pieces = (b"\r\n" + body).split(boundary, most_images + 2)
    if not pieces[-1].startswith(b"--"):
        limit = f"{most_images} images (--max-request-images)"
        raise HTTPException(400, f"the multipart body is cut short, or has more than {limit}")
    parts = {}
    for piece in pieces[1:-1]:
        headers, _, content = piece.partition(b"\r\n\r\n")
        parsed = BytesHeaderParser().parsebytes(headers[:_LONGEST_HEADERS].lstrip())
        parts[str(parsed.get_param("name", "", "content-disposition"))] = content
    return parts
