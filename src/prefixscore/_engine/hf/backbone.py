"""A Hugging Face model, seen as a body that gives hidden states and a head."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from prefixscore._engine.hf.attention import IMPLEMENTATION, Pass
from prefixscore._engine.hf.compiled import CompiledLayers
from prefixscore._engine.hf.context import context_of, ropes_of
from prefixscore._engine.hf.hybrids import mixers_of, tree_forwards
from prefixscore._engine.kernels.head import LinearHead, read_targets
from prefixscore._engine.kernels.interface import CannotShareError, Kernel
from prefixscore._engine.trie.fans import Taps
from prefixscore._engine.trie.ragged import Indices

_PLACEHOLDER_KEYS = [
    f"{medium}_token_{name}" for medium in ("image", "video", "audio") for name in ("id", "index")
]
_LOGIT_KEYS = ("logit_scale", "logits_scaling", "final_logit_softcapping")


class Pasted(NamedTuple):
    """What images change in a pass."""

    arguments: dict[str, Any]
    """For the body, in place of the usual ones."""
    images: tuple[Tensor, Tensor, Tensor] | None = None
    """The rows of their tokens, the ids to look up there, and the embeddings to put there."""


class Backbone:
    """Wraps a causal language model, or the bare body of one, which gives only hidden states."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.context, self.ropes = context_of(self.config), ropes_of(self.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.head = model.get_output_embeddings()
        self.body = model if self.head is None else find_body(model)
        self.vocabulary: int = len(model.get_input_embeddings().weight)
        if self.head is not None:
            self.vocabulary = min(self.vocabulary, len(self.head.weight))
        self.placeholders = _placeholders(model.config, self.vocabulary)
        self.int16_errors: np.ndarray | None = None
        """If its layers are in int16, how far that moved a sample's scores, or else its states."""

    @property
    def activation_bytes(self) -> int:
        """A generous estimate of what one token takes while a layer runs on it."""
        hidden = self.body.get_input_embeddings().weight.shape[1]
        layers = [m for m in self.body.modules() if not isinstance(m, torch.nn.Embedding)]
        widths = (width for module in layers for width in _widths(module))
        experts = getattr(self.config, "num_experts_per_tok", None)
        widest = max(widths, default=hidden) * (experts if isinstance(experts, int) else 1)
        return 4 * widest * self.dtype.itemsize + 8 * hidden * 4  # norms work in float32

    def blanks(self, count: int) -> Tensor:
        """A row of token ids, for a forward whose values do not matter."""
        return torch.zeros((1, count), dtype=torch.long, device=self.device)

    def run_pass(
        self,
        tokens: Tensor,
        depths: Tensor,
        forest_pass: Pass,
        *,
        skip: bool,
        compiled: CompiledLayers | None,
        pasted: Pasted | None = None,
    ) -> Tensor:
        """The final hidden states of the pass's read rows. The others may `skip` the last MLP."""
        rows = forest_pass.read_rows
        # A graph holds for any size from 2 on. So a lone token runs eagerly, and rows are padded.
        if compiled and len(rows) < 2:
            rows = torch.nn.functional.pad(rows, (0, 2))
        with ExitStack() as changes:
            change = changes.enter_context
            change(self.our_attention())
            change(_only_on_rows(self.last_feed_forward if skip else None, rows))
            for module, forward in self._tree_forwards if forest_pass.recurrence else ():
                change(replaced(module, "forward", MethodType(forward, module)))
            if compiled and len(tokens) > 1:
                for layer in self.layers:
                    change(replaced(layer, "forward", partial(compiled.run, layer.forward, rows)))
            if pasted and pasted.images:
                places, ids, embeddings = pasted.images
                tokens, table = tokens.index_copy(0, places, ids), self.body.get_input_embeddings()
                change(table.register_forward_hook(partial(_paste, places, embeddings)))
            # Without a mask, transformers would read each drop in depth as a new sequence.
            given = {"position_ids": depths[None], "attention_mask": torch.ones_like(tokens)[None]}
            given |= pasted.arguments if pasted else {}
            output = self.body(
                input_ids=tokens[None], use_cache=False, forest_pass=forest_pass, **given
            )
        if not forest_pass.kept.layers and not forest_pass.recurrence:
            raise CannotShareError("its attention does not go through the attention interface")
        return output.last_hidden_state[0, forest_pass.read_rows]

    def our_attention(self) -> AbstractContextManager[None]:
        return replaced(self.body.config, "_attn_implementation", IMPLEMENTATION)

    def run_on(self, cache: Any, tokens: Tensor, *, keep: bool) -> tuple[Tensor, Any]:
        """The final hidden states of `tokens` after those in the model's own `cache`, if any.

        That cache is used up. The one that follows is given if there was one, or to `keep` it.
        """
        if cache is None and not keep:
            return self.body(input_ids=tokens, use_cache=False).last_hidden_state, None
        earlier = {} if cache is None else {self._cache_name: cache}
        output = self.body(input_ids=tokens, use_cache=True, **earlier)
        return output.last_hidden_state, output[self._cache_name]

    @contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        """Within this, the body's final state has the outputs of those layers joined before it."""
        outputs: dict[int, Any] = {}

        def keep(place: int, _layer: Any, _inputs: Any, output: Any) -> None:
            state = output[0] if isinstance(output, tuple | list) else output
            if isinstance(state, Tensor):
                outputs[place] = state.clone()  # the next layer may add to it in place

        def join(_body: Any, _inputs: Any, output: Any) -> None:
            final = output.last_hidden_state
            found = (outputs.pop(place, final) for place in range(len(taps)))
            # The final state stands in for a layer that has several streams, or another width.
            states = [state if state.shape == final.shape else final for state in found]
            output.last_hidden_state = torch.cat([*states, final], -1)

        with ExitStack() as hooks:
            for place, share in enumerate(taps if self.layers else ()):
                layer = self.layers[int(share * (len(self.layers) - 1))]
                hooks.enter_context(layer.register_forward_hook(partial(keep, place)))
            if taps:
                hooks.enter_context(self.body.register_forward_hook(join))
            yield

    def read(
        self,
        states: Tensor,
        rows: Indices,
        targets: Indices,
        top: int,
        kernel: type[Kernel] | None = None,
    ) -> Tensor:
        """Run the head on `states`; see `read_targets`."""
        if not (head := self._linear_head):
            return read_targets(states, rows, targets, lambda some: [self.logits(some)], 128, top)
        if kernel and not top:
            return kernel.read(head, states, rows, targets)
        return head.read(states, rows, targets, top)

    def float32_logits(self) -> AbstractContextManager[None]:
        """Within this, the model's own forward does not round its logits to half precision."""
        if self.dtype == torch.float32 or type(self.head) is not torch.nn.Linear:
            return nullcontext()
        return replaced(self.head, "forward", LinearHead(self.head.weight, self.head.bias).logits)

    def logits(self, states: Tensor, like: Any = None) -> Tensor:
        """The model's own head code, with its scales and caps, run on given hidden states.

        `like` is any output of the body. Without one, the first call makes a forward to get it.
        """
        blank = like or self._blank_output
        output = type(blank)(last_hidden_state=states[None].to(blank.last_hidden_state.dtype))
        with replaced(self.body, "forward", lambda *_, **__: output), self.float32_logits():
            return self.model(input_ids=self.blanks(len(states)), use_cache=False).logits[0]

    @cached_property
    def layers(self) -> list[Any]:
        """The body's repeated blocks: of its lists of modules, the one with the most weights."""
        lists = [m for m in self.body.modules() if isinstance(m, torch.nn.ModuleList)]
        stack = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=())
        return list(dict.fromkeys(stack))

    @cached_property
    def mixers(self) -> list[Any]:
        """The recurrent and convolutional modules that have a form for trees."""
        return mixers_of(self.body)

    @cached_property
    def last_feed_forward(self) -> Any:
        """The last layer's MLP, if it is a plain one: nothing after it mixes tokens."""
        layers = getattr(self.body, "layers", None) or [None]
        mlp = getattr(layers[-1], "mlp", None)
        plain = isinstance(getattr(mlp, "down_proj", None), torch.nn.Linear)
        return mlp if plain else None

    @cached_property
    def _tree_forwards(self) -> list[tuple[Any, Callable[..., Any]]]:
        return tree_forwards(self.body)

    @cached_property
    def _cache_name(self) -> str:
        """It differs between families, and between releases of transformers."""
        for name, value in self.body(input_ids=self.blanks(2), use_cache=True).items():
            if isinstance(value, Cache):
                return name
        raise CannotShareError("it gives no cache to copy")

    @cached_property
    def _blank_output(self) -> Any:
        return self.body(input_ids=self.blanks(1), use_cache=False)

    @cached_property
    def _linear_head(self) -> LinearHead | None:
        """The head as its config describes it, if the model's own code gives the same logits."""
        columns = getattr(self.head, "columns", None)
        if type(self.head) is not torch.nn.Linear and not columns:
            return None
        scale, divisor, cap = (getattr(self.config, key, None) for key in _LOGIT_KEYS)
        scale = (scale or 1) / (divisor or 1)
        head = LinearHead(self.head.weight, self.head.bias, scale, cap, columns)
        # States this large would run into any cap.
        states = torch.linspace(-100, 100, self.head.in_features)[None].to(self.device, self.dtype)
        own, ours = self.logits(states).float(), head.logits(states)
        same = own.shape == ours.shape and (own - ours).abs().max() <= 1e-4 * own.abs().max()
        return head if same else None


def find_body(model: Any) -> Any:
    """The part of a language model, or of a wrapper around one, that gives its hidden states."""
    for body in (model.get_decoder(), model.base_model, *model.children()):
        if body is not model and hasattr(body, "get_input_embeddings"):
            return body if body.get_output_embeddings() is None else find_body(body)
    return model


def _widths(module: Any) -> list[int]:
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        # a packed weight's shape is not the layer's
        return [module.in_features, module.out_features]
    return [max(weight.shape) for weight in module.parameters(recurse=False) if weight.dim()]


def _placeholders(config: Any, vocabulary: int) -> tuple[int, ...]:
    ids = {getattr(config, key, None) for key in _PLACEHOLDER_KEYS}
    # Gemma 3n's wrapper embeds the last ids itself, and its language model cannot.
    text_ids = getattr(config.get_text_config(), "vocab_size_per_layer_input", None)
    ids.update(range(text_ids or vocabulary, vocabulary))
    return tuple(sorted(token for token in ids if isinstance(token, int)))


def _paste(rows: Tensor, embeddings: Tensor, _table: Any, _ids: Any, output: Tensor) -> Tensor:
    return output.index_copy(1, rows, embeddings[None].to(output.dtype))


def _only_on_rows(module: Any, rows: Tensor) -> AbstractContextManager[None]:
    """Run a token-wise module on `rows` alone, with zeros for the other tokens."""
    if module is None:
        return nullcontext()
    forward = module.forward

    def on_rows(states: Tensor) -> Tensor:
        output = forward(states.index_select(-2, rows))
        return output.new_zeros(states.shape).index_copy_(-2, rows, output)

    return replaced(module, "forward", on_rows)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    inherited = inspect.ismethod(original) and name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
