"""A checkpoint's processor, which loads only once an image is to be read."""

from typing import Any

from prefixscore._engine.hf.context import context_of
from prefixscore._errors import UsageError
from prefixscore._images.album import Album
from prefixscore._images.files import pillow
from prefixscore._images.processor import Processor

_FILES = ("processor_config.json", "preprocessor_config.json")


def given_processor(tokenizer: Any) -> Any:
    """What was passed as a tokenizer, if it is a processor."""
    return tokenizer if hasattr(tokenizer, "image_processor") else None


def image_token_of(config: Any) -> int | None:
    ids = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((own for own in ids if isinstance(own, int)), None)


def open_album(checkpoint: Any, options: Any, given: Any = None) -> Album:
    """For a `Checkpoint`. `given` is a processor that replaces its own."""
    config = checkpoint.config
    if (placeholder_id := image_token_of(config)) is None:
        raise UsageError(f"{checkpoint.name} takes no images: its config has no token for them")
    pillow()
    with checkpoint.loading("processor"):
        hf = given or _load_processor(checkpoint)
        template = hf.chat_template or checkpoint.tokenizer.hf.chat_template
        processor = Processor(hf, dict(options or {}), _default(template))
        processor.check_options()
        context = context_of(config.get_text_config())
        album = Album(processor, checkpoint.tokenizer, placeholder_id, context)
    with checkpoint.explaining(f"{checkpoint.name} cannot be given images"):
        album.trial()
    return album


def _load_processor(checkpoint: Any) -> Any:
    import transformers

    adapter = checkpoint.adapter
    source = adapter if adapter and any(map(adapter.file, _FILES)) else checkpoint.source
    if not any(map(source.file, _FILES)):
        raise ValueError(f"it has no {_FILES[1]}; for a model in memory, pass one as tokenizer=")
    options = {"revision": source.commit, "trust_remote_code": checkpoint.trust_remote_code}
    named = (source.read_json(name).get("processor_class", "") for name in _FILES)
    kind = getattr(transformers, next(filter(None, named), ""), None)
    kind = kind or transformers.PROCESSOR_MAPPING.get(type(checkpoint.config), None)
    if kind and "video_processor" in kind.get_attributes():
        return without_video(kind).from_pretrained(source.name, video_processor={}, **options)
    return transformers.AutoProcessor.from_pretrained(source.name, **options)


def without_video(kind: Any) -> Any:
    """Such a processor's half for videos needs torchvision. For images, Pillow is enough."""

    def check(self: Any, name: str, part: Any) -> None:
        if name != "video_processor":
            kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})


def _default(template: Any) -> str | None:
    return template.get("default") if isinstance(template, dict) else template
