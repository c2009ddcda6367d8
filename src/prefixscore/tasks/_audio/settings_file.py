"""The `--settings` file of the two audio commands."""

import logging
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.text import read_json
from prefixscore.tasks._audio.settings import AudioSettings

_log = logging.getLogger(__name__)


def read_settings(path: str, encoding: str | None) -> dict[str, Any]:
    settings = read_json(path, encoding)
    if not isinstance(settings, dict):
        raise UsageError(f'{path} must hold a JSON object, such as {{"drop_cond_ratio": 0.1}}')

    # Other keys are ignored, so a misspelt one would go unnoticed.
    known = [field.name for field in fields(AudioSettings)]
    unset = [name for name in known if name not in settings]
    for key in settings:
        if key not in known and (alike := get_close_matches(key.lower(), unset, 1, 0.85)):
            _log.warning("Ignoring %r in %s; did you mean %s?", key, path, alike[0])
    if settings and unset == known:
        _log.warning("%s has none of the settings; using the defaults.", path)
    return settings
