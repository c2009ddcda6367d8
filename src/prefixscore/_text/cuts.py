"""Where a text can be cut, so that its pieces, tokenised apart, give the tokens of the whole.

With most tokenizers "New York" is "New" and then " York", whatever stands around them. That is
worked out once for each tokenizer, from its parts and by a trial. One that is not understood gets
no cuts, and so tokenises whole strings.
"""

import json
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

# No normalizer turns one of these into a space, or into nothing.
_LETTERS = (
    "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u03b1-\u03c9\u0400-\u0481"
    "\u05d0-\u05ea\u0621-\u063a\u0641-\u064a\u3041-\u3096\u4e00-\u9fa5\uac00-\ud7a3"
)
_VISIBLE = f"!-~{_LETTERS}"
# Kinds of cut, as the character before and the text after. Each is tried by itself.
_KINDS = (
    (_LETTERS, f" [{_LETTERS}]"),
    (_VISIBLE, f" [{_LETTERS}]"),
    (_VISIBLE, " [!-~]"),
    (f"0-9{_LETTERS}", "\n"),
)
_TRIAL_CHARACTERS = f"aeZs19{string.punctuation}\u00e9\u03b1\u0436\u05d0\u0627\u3042\u4e00\uac00"
_TRIAL_AFTER = [*(f" {character}" for character in _TRIAL_CHARACTERS), " the end", "\n", "\n\nThe"]
_SHORTEST_PIECE = 128  # characters

# These look no further than a word, or a run of white space.
_LOCAL_PARTS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Nmt"),
    *("Precompiled", "Prepend", "Strip", "ByteLevel", "Metaspace", "BertPreTokenizer"),
    *("Whitespace", "WhitespaceSplit", "Punctuation", "Digits"),
}
_SPACES = ({"String": " "}, {"Regex": " {2,}"}, {"Regex": r"\s+"})
_HARMLESS = re.compile(r"\(\?!\\S\)|\\s\+\$| \?|\[(?:\\.|[^\]\\])*\]|\\[^bBAGKZz]")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|[\\^$. ]")


@dataclass(frozen=True)
class Cuts:
    anchor: str
    """Goes before a later piece, which some tokenizers would treat as the start of a text."""
    _cut: re.Pattern[str]
    _piece: re.Pattern[str]
    _up_to_last: re.Pattern[str]

    def pieces(self, text: str) -> list[str]:
        """Texts that start alike get the same first pieces."""
        return self._piece.findall(text) or [text]

    def last(self, text: str) -> int:
        """The position of the last cut, or 0."""
        found = self._up_to_last.match(text)
        return found.end() if found else 0

    def all_between(self, character: str, texts: tuple[str, ...]) -> bool:
        """Whether there is a cut between the character and each of the texts."""
        return all(self._cut.match(character + text, 1) for text in texts)


def find_cuts(backend: Any) -> Cuts | None:
    """`backend` is a `tokenizers.Tokenizer`."""
    try:
        parts = [*_parts(backend.normalizer), *_parts(backend.pre_tokenizer)]
    except Exception:  # a part that is written in Python cannot be inspected
        return None
    added = backend.get_added_tokens_decoder()
    odd = getattr(backend.model, "dropout", None) or any(t.single_word for t in added.values())
    if odd or not all(map(_is_local, parts)):
        return None

    space = re.escape("".join(_normalized(backend, "a a").split("a")[1:2]) or " ")
    # After an added token, text starts afresh. Nor may a cut fall inside one.
    contents = [token.content for token in added.values()]
    before_a_gap = set(re.findall(rf"(.)(?=[\s{space}\0])", "\0".join([*contents, ""])))
    unsplit = _merges_whole_text(backend, parts)
    if unsplit:
        before_a_gap |= set(re.findall("(.)(?=[ \u2581\n])", "\0".join(backend.get_vocab())))
    unsafe = "".join(before_a_gap) + "".join(before_a_gap).swapcase() + "\0"
    if not (anchor := next((letter for letter in "aqxz" if letter not in unsafe), None)):
        return None

    kinds = (f"(?<=[{before}])(?<![{re.escape(unsafe)}])(?={after})" for before, after in _KINDS)
    cuts = [kind for kind in kinds if _holds(backend, kind, anchor, must_split=not unsplit)]
    if markers := _markers(backend, anchor):
        cuts.append(f"(?<=.)(?={'|'.join(map(re.escape, markers))})")
    if not cuts:
        return None
    cut = f"(?:{'|'.join(cuts)})"
    patterns = cut, f".{{{_SHORTEST_PIECE},}}?{cut}|.+", f".*{cut}"
    return Cuts(anchor, *(re.compile(pattern, re.DOTALL) for pattern in patterns))


def _parts(component: Any) -> Iterator[dict[str, Any]]:
    pending = [json.loads(component.__getstate__())] if component is not None else []
    while pending:
        part = pending.pop()
        if part["type"] == "Sequence":
            pending += part.get("normalizers", []) + part.get("pretokenizers", [])
        else:
            yield part


def _is_local(part: dict[str, Any]) -> bool:
    if part["type"] not in ("Replace", "Split"):
        return part["type"] in _LOCAL_PARTS
    if part["pattern"] in _SPACES:
        return part.get("content", " ") in (" ", "\u2581")
    pattern = part["pattern"].get("Regex", "^")
    return part["type"] == "Split" and not _LOOKS_AROUND.search(_HARMLESS.sub("", pattern))


def _normalized(backend: Any, text: str) -> str:
    return text if backend.normalizer is None else backend.normalizer.normalize_str(text)


def _merges_whole_text(backend: Any, parts: list[dict[str, Any]]) -> bool:
    """Whether this is SentencePiece's BPE, in which only the vocabulary keeps words apart."""
    model = backend.model
    if type(model).__name__ != "BPE":
        return False
    as_written = all(
        part["type"] in ("Prepend", "Metaspace") or part.get("pattern") == _SPACES[0]
        for part in parts
    )
    by_word = model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix
    has_bytes = all(model.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256))
    # An unknown line end could be fused with an unknown character before it.
    marks_unknown = model.unk_token is not None and model.token_to_id("\n") is not None
    drops_nothing = marks_unknown or (model.byte_fallback and has_bytes)
    has_space = model.token_to_id("\u2581") is not None and len(parts) > 0
    return as_written and not by_word and drops_nothing and has_space


def _holds(backend: Any, kind: str, anchor: str, *, must_split: bool) -> bool:
    """Try a kind of cut between all sorts of characters."""
    befores, cut = [f"It is the{character}" for character in _TRIAL_CHARACTERS], re.compile(kind)
    texts = [anchor, *befores, *(anchor + after for after in _TRIAL_AFTER)]
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
    pairs = [(a, b) for a, b in product(befores, _TRIAL_AFTER) if cut.match(a + b, len(a))]
    wholes = backend.encode_batch([a + b for a, b in pairs], add_special_tokens=False)
    for (before, after), whole in zip(pairs, wholes, strict=True):
        first, second = ids[before], ids[anchor + after][len(ids[anchor]) :]
        words = whole.word_ids[len(first) - 1 : len(first) + 1]
        if whole.ids != first + second or (must_split and len(set(words)) < len(words)):
            return False
    return bool(pairs)


def _markers(backend: Any, anchor: str) -> list[str]:
    """Added tokens such as <|im_start|>, at which the tokenizer splits before all else."""
    added = backend.get_added_tokens_decoder()
    inner = set("".join(token.content[1:] for token in added.values()))
    stripping = {token.content[0] for token in added.values() if token.lstrip}
    markers = {
        number: token.content
        for number, token in added.items()
        if token.content[0] in {"<", "["} - inner - stripping
        and (backend.normalizer is None or not token.normalized)
    }
    texts = [anchor + content for content in markers.values()]
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    return [markers[n] for n, e in zip(markers, encodings, strict=True) if e.ids[-1:] == [n]]
