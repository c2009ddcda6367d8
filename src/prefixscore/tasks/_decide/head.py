"""AgentJev's candidate-set head. Its modules bear the names that checkpoints use."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from prefixscore.tasks._decide.head_files import HeadFiles

_PARTS = ("proj_in.", "set_encoder.", "proj_out.", "scorer.")
_ATTENTION_HEADS = 4
_QUESTIONS_PER_CALL = 64


class CandidateHead(nn.Module):
    """Scores each candidate in the light of the others. It has no positions, so no order."""

    def __init__(self, hidden: int, width: int, layers: int, scorer_width: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            width, _ATTENTION_HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.proj_in = nn.Linear(hidden, width)
        self.set_encoder = nn.ModuleDict({"encoder": encoder})
        self.proj_out = nn.Linear(width, hidden)
        self.scorer = nn.Sequential(
            OrderedDict(
                norm=nn.RMSNorm(hidden, eps=1e-6),
                fc1=nn.Linear(hidden, scorer_width),
                activation=nn.SiLU(),
                fc2=nn.Linear(scorer_width, 1),
            )
        )

    def forward(self, sets: Sequence[Tensor]) -> Tensor:
        """Sets of [candidates, hidden] -> [sets, most candidates], padded with -inf."""
        device = self.proj_in.weight.device
        vectors = pad_sequence(list(sets), batch_first=True).to(device)
        counts = torch.tensor([len(candidates) for candidates in sets], device=device)
        padding = torch.arange(vectors.shape[1], device=device) >= counts[:, None]
        mixed = self.set_encoder["encoder"](self.proj_in(vectors), src_key_padding_mask=padding)
        logits = self.scorer(vectors + self.proj_out(mixed))[..., 0]
        return logits.masked_fill(padding, -torch.inf)

    @torch.no_grad()
    def infer(self, sets: Sequence[Tensor]) -> list[Tensor]:
        """Each question's logits, on the CPU. Sets of like size run together, to pad little."""
        order = sorted(range(len(sets)), key=lambda index: len(sets[index]))
        logits: dict[int, Tensor] = {}
        for start in range(0, len(order), _QUESTIONS_PER_CALL):
            chosen = order[start : start + _QUESTIONS_PER_CALL]
            logits.update(zip(chosen, self([sets[i] for i in chosen]).cpu(), strict=True))
        return [logits[index][: len(candidates)] for index, candidates in enumerate(sets)]


def load_head(files: HeadFiles, hidden: int) -> CandidateHead:
    """The head in float32, with its sizes read from the weights' shapes."""
    with files.reading_weights(), safe_open(str(files.weights), "pt") as file:
        names = [name for name in file.keys() if name.startswith(_PARTS)]  # noqa: SIM118
        return _from_weights({name: file.get_tensor(name).float() for name in names}, hidden)


def _from_weights(weights: Mapping[str, Tensor], hidden: int) -> CandidateHead:
    width, scorer_width = len(weights["proj_in.weight"]), len(weights["scorer.fc1.weight"])
    layers = sum(name.endswith(".linear1.weight") for name in weights)
    with torch.device("meta"):
        head = CandidateHead(hidden, width, max(layers, 1), scorer_width)
    shapes = {name: list(blank.shape) for name, blank in head.state_dict().items()}
    for name in sorted(shapes.keys() | weights.keys()):
        if (shape := list(weights[name].shape)) != shapes.get(name):
            raise ValueError(f"{name} has the shape {shape}, but {shapes.get(name)} is expected")
    head.load_state_dict(weights, assign=True)
    return head.eval()
