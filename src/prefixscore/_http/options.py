"""What an endpoint serves, and within which limits."""

import ipaddress
import os
import socket
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from prefixscore._errors import UsageError
from prefixscore._model import ModelOptions
from prefixscore._model.options import GPUS_PER_ACTOR_HELP, check_gpu_share
from prefixscore._options import Options, option
from prefixscore.tasks import DecideTask

API_KEY_VARIABLE = "PREFIXSCORE_API_KEY"


@dataclass(frozen=True)
class RequestLimits(Options):
    max_body_mb: float = option(8, minimum=0.001, help="The largest request body, in MiB.")
    max_candidates: int = option(16384, minimum=1, help="Candidates or options in one request.")
    max_path_chars: int = option(
        1 << 25, minimum=1, help="Characters in one request, its prompt counted once a candidate."
    )
    max_messages: int = option(2048, minimum=1, help="Messages in one chat.")
    max_reply_logprobs: int = option(
        1 << 20, minimum=1, help="Tokens and their rivals that one reply may list."
    )
    max_json_depth: int = option(64, minimum=1, help="Levels of nesting in a request body.")
    max_images: int = option(8, minimum=1, help="Images in one prompt or state.")
    max_request_images: int = option(64, minimum=1, help="Images in one request, with examples.")
    max_megapixels: float = option(
        32, minimum=0, help="A larger image is refused, and not decoded."
    )
    max_queue: int = option(256, minimum=1, help="Unanswered requests that a replica takes on.")

    @property
    def of_images(self) -> dict[str, Any]:
        """As a task's options."""
        return {"max_images": self.max_images, "max_megapixels": self.max_megapixels}

    @property
    def body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)


@dataclass(frozen=True)
class ServeOptions(Options):
    head: str | None = option(None, help="A head from `prefixscore fit`, for the first model.")
    list_options: bool = option(False, help="Show the options in a zero-shot decision's prompt.")
    template: str | None = option(
        None, help="A zero-shot prompt of your own, with {state}, {question} and {options}."
    )
    letters: bool = option(False, help="Zero-shot decisions list the options, and score letters.")
    rotations: int | str | None = option(None, help="With --letters, how many orders to average.")
    baseline: Literal["blank", "none"] | None = option(
        None, help="What zero-shot decisions subtract. Default: blank."
    )
    no_key: bool = option(False, help="Allow an address other than loopback with no API key.")
    allow_chat_templates: bool = option(False, help="Run a Jinja template that a client sends.")
    trace: bool = option(False, help="Keep the latest calls, at /api/backend-traces.")
    max_traces: int = option(100, minimum=1, help="How many calls --trace keeps.")
    gpus_per_actor: float | None = option(None, minimum=0, help=GPUS_PER_ACTOR_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_gpu_share(self.gpus_per_actor)
        self.zero_shot()  # refuses bad options

    def zero_shot(self) -> DecideTask:
        names = "list_options", "template", "letters", "rotations", "baseline"
        return DecideTask(**{name: getattr(self, name) for name in names})


def api_key_from_environment() -> str | None:
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None


@dataclass
class Endpoint:
    models: list[ModelOptions]
    """The first is the default."""
    options: ServeOptions = field(default_factory=ServeOptions)
    limits: RequestLimits = field(default_factory=RequestLimits)
    api_key: str | None = field(default_factory=api_key_from_environment, repr=False)

    def __post_init__(self) -> None:
        names = [model.model for model in self.models]
        if not names:
            raise UsageError("there is no model to serve")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"--model {repeated[0]} is given twice")
        # A revision, a file or an adapter belongs to one model, as a head does.
        first, *others = self.models
        unset: Any = dict.fromkeys(("revision", "gguf_file", "adapter", "adapter_revision"))
        unset["processor_options"] = None
        self.models = [first, *(replace(model, **unset) for model in others)]

    def check_may_listen_on(self, host: str) -> None:
        if not (self.api_key or self.options.no_key or _is_loopback(host)):
            raise UsageError(
                f"on {host or 'every address'}, anyone who can reach this machine could call: set "
                f"{API_KEY_VARIABLE}, or allow that with --no-key (no_key in a Serve config)"
            )


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot find the address of {host}: {error}") from error
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
