"""Refuses a call that asks for too much, at a cost that does not grow with what it asks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from fastapi import HTTPException
from pydantic_core import to_json

from prefixscore._http.options import RequestLimits
from prefixscore._http.scorer import ServedScorer
from prefixscore._images.cells import count_images
from prefixscore._options import flag
from prefixscore._text.messages import holds_messages
from prefixscore._text.tokenizer import Tokenizer

_WRITTEN_ROLE = re.compile(r"""["'](?:role|from)["']\s*:""")
_IMAGE_DATA = re.compile(rb'"(?:url|image|image_url|images)":\[?(?:"data:[^"]*",?)+')
_CHARACTERS_AT_ONCE = 1 << 16
_MOST_TOKENS_A_CHARACTER = 4
_TOKENS_ADDED_BY_A_CUT = 4


def length_of(value: object) -> int:
    """The characters of a text or of objects such as messages, or the number of token ids."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        return len(to_json(value))
    return len(value) if isinstance(value, str | list) else 0


def length_without_images(chat: object) -> int:
    """The same for messages or examples. An image is not repeated in each path."""
    if not (isinstance(chat, list) and chat and isinstance(chat[0], dict)):
        return length_of(chat)
    return len(_IMAGE_DATA.sub(b"", to_json(chat)))


def check_images(rows: Iterable[Mapping[str, Any]], limits: RequestLimits) -> None:
    """Each row, or example, may have `images` and a `prompt` of messages."""
    count = 0
    for row in rows:
        listed = row.get("images") or []
        count += count_images(row.get("prompt")) + (len(listed) if isinstance(listed, list) else 1)
    _check(400, f"images: {count} in all", count, limits, "max_request_images")


def check_count(field: str, count: int, limits: RequestLimits) -> None:
    _check(400, f"{field}: {count} candidates", count, limits, "max_candidates")


def check_characters(field: str, characters: int, limits: RequestLimits) -> None:
    """Each path holds the whole prompt, so a small body can stand for a great deal of text."""
    found = f"{field}: with what precedes each, they come to {characters} characters"
    _check(413, found, characters, limits, "max_path_chars")


def message_count(chat: object) -> int:
    if isinstance(chat, str):
        return len(_WRITTEN_ROLE.findall(chat)) if holds_messages(chat) else 0
    return len(chat) if isinstance(chat, list) else 0


def check_messages(field: str, chat: object, limits: RequestLimits, before: int = 0) -> None:
    """A chat template may take more than linear time, and no render can be interrupted."""
    count = before + message_count(chat)
    _check(400, f"{field}: {count} messages", count, limits, "max_messages")


def check_reply(
    field: str, texts: Sequence[Any], rivals: int, tokenizer: Tokenizer, limits: RequestLimits
) -> None:
    """The reply is to list every token of these texts or ids, each with its rivals."""
    most = limits.max_reply_logprobs // (1 + rivals)
    if _has_more_tokens(texts, most, tokenizer):
        raise HTTPException(
            413,
            f"{field}: more than {most} tokens with {rivals} rivals each, but a reply may list "
            f"{limits.max_reply_logprobs} log-probabilities (--max-reply-logprobs)",
        )


def check_longest(texts: Mapping[str, Any], scorer: ServedScorer) -> None:
    """Find by its name a text that cannot fit, before a great many others are tokenised."""
    lengths = {name: length_of(text) for name, text in texts.items()}
    if sum(lengths.values()) <= _CHARACTERS_AT_ONCE or not (context := scorer.info.context):
        return
    longest = max(lengths, key=lengths.__getitem__)
    if _has_more_tokens([texts[longest]], context, scorer.tokenizer):
        raise HTTPException(
            400,
            f"too long: {longest} has more than {context} tokens, "
            f"and the model's context is {context}",
        )


def _check(status: int, found: str, size: int, limits: RequestLimits, name: str) -> None:
    if size > (most := getattr(limits, name)):
        raise HTTPException(status, f"{found}, but the limit is {most} ({flag(name)})")


def _has_more_tokens(texts: Sequence[Any], most: int, tokenizer: Tokenizer) -> bool:
    if sum(map(length_of, texts)) * _MOST_TOKENS_A_CHARACTER <= most:
        return False
    return any(total > most for total in accumulate(_token_counts(texts, tokenizer)))


def _token_counts(texts: Iterable[Any], tokenizer: Tokenizer) -> Iterator[int]:
    for text in texts:
        if not isinstance(text, str):
            yield length_of(text)
            continue
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            [tokens] = tokenizer.encode([text[start : start + _CHARACTERS_AT_ONCE]])
            yield len(tokens) - _TOKENS_ADDED_BY_A_CUT * bool(start)
