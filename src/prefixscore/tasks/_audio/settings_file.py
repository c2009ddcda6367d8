"""The `--settings` file of the two audio commands."""

import json
import logging
from dataclasses import fields, replace
from difflib import get_close_matches

from prefixscore._errors import UsageError, first_line
from prefixscore._inputs.formats.text import read_text
from prefixscore.tasks._audio.settings import AudioSettings
from prefixscore.tasks._audio.task import AudioTask

_log = logging.getLogger(__name__)


def with_settings(task: AudioTask, path: str | None, encoding: str | None) -> AudioTask:
    if path is None:
        return task
    text = read_text(path, encoding)
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {first_line(error)}") from error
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
    return replace(task, settings=settings)
