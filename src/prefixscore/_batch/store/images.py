"""A part's footer lists the image files that its rows named, so that a change to one is noticed."""

import json

import pyarrow.parquet as pq

from prefixscore._inputs.images import Seen

_KEY = "prefixscore.images"


def as_footer(images: Seen) -> dict[str, str]:
    return {_KEY: json.dumps(list(images.items()))} if images else {}


def images_in(part: pq.ParquetFile) -> Seen:
    listed = json.loads((part.metadata.metadata or {}).get(_KEY.encode(), "[]"))
    return {(folder, path): digest for (folder, path), digest in listed}
