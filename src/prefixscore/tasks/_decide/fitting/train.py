"""Training the head on stored vectors, and fitting its temperatures."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from prefixscore.tasks._decide.fitting.examples import Example
from prefixscore.tasks._decide.head import CandidateHead
from prefixscore.tasks._decide.head_files import QUESTION_TYPES

# Chosen on held-out Banking77 training states. At the scorer's rate, the set encoder memorises.
_WIDTH, _LAYERS, _SCORER_WIDTH = 64, 1, 128
_SCORER_RATE, _SET_RATE, _WEIGHT_DECAY = 1e-3, 1e-4, 0.1
_BATCH, _INPUT_DROPOUT, _AVERAGING = 32, 0.1, 0.95
_FEWEST_STEPS, _MOST_STEPS = 20, 1000  # in a round, which is otherwise one epoch
_MOST_ROUNDS, _PATIENCE = 100, 4


def train_head(training: Sequence[Example], stopping: Sequence[Example]) -> CandidateHead:
    """The head from the round with the lowest log loss on `stopping`. The seed is fixed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mean, spread = _moments(training)
        head = _initial_head(spread)
        optimizer = _optimizer(head)
        averaged = AveragedModel(head, multi_avg_fn=get_ema_multi_avg_fn(_AVERAGING))
        batches = _endless_batches(training)
        steps = min(max(len(training) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)

        best, least, stale = _uncentred(head, mean), torch.inf, 0
        for _ in range(_MOST_ROUNDS):
            for _, batch in zip(range(steps), batches, strict=False):
                noisy = [nn.functional.dropout(e.vectors - mean, _INPUT_DROPOUT) for e in batch]
                optimizer.zero_grad()
                _log_loss(head(noisy), _golds(batch)).mean().backward()
                optimizer.step()
                averaged.update_parameters(head)
            latest = _uncentred(averaged.module, mean)
            loss = float(_log_loss(_logits(latest, stopping), _golds(stopping)).mean())
            best, least, stale = (latest, loss, 0) if loss < least else (best, least, stale + 1)
            if stale == _PATIENCE:
                break
    return best


def fit_temperatures(head: CandidateHead, examples: Sequence[Example]) -> dict[str, float]:
    """For each type, the temperature with the lowest log loss; 1 for a type with no example."""
    temperatures = dict.fromkeys(QUESTION_TYPES, 1.0)
    grid = torch.linspace(-3, 3, 301).double()
    for kind in QUESTION_TYPES:
        if alike := [example for example in examples if example.type == kind]:
            logits, golds = _logits(head, alike), _golds(alike)
            # The square is a weak pull towards 1: a few right answers would otherwise argue for 0.
            costs = [_log_loss(logits / log.exp(), golds).sum() + log**2 for log in grid]
            temperatures[kind] = round(float(grid[torch.stack(costs).argmin()].exp()), 4)
    return temperatures


def _moments(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Each dimension's mean and standard deviation, without a second copy of the vectors."""
    count = sum(len(example.vectors) for example in examples)
    total = torch.zeros(examples[0].vectors.shape[1], dtype=torch.float64)
    mean = sum((example.vectors.sum(0) for example in examples), total) / count
    variance = sum(((e.vectors - mean).square().sum(0) for e in examples), total) / count
    return mean.float(), variance.sqrt().float().clamp(min=1e-6)


def _initial_head(spread: Tensor) -> CandidateHead:
    """It starts as a scorer of each standardised vector alone."""
    head = CandidateHead(len(spread), _WIDTH, _LAYERS, _SCORER_WIDTH)
    typical = spread.square().mean().sqrt()
    nn.init.zeros_(head.proj_out.weight)
    nn.init.zeros_(head.proj_out.bias)
    head.get_parameter("scorer.norm.weight").data = (typical / spread).clamp(max=100)
    return head


def _optimizer(head: CandidateHead) -> torch.optim.Optimizer:
    mixing = [p for name, p in head.named_parameters() if not name.startswith("scorer.")]
    groups = [
        {"params": list(head.scorer.parameters()), "lr": _SCORER_RATE},
        {"params": mixing, "lr": _SET_RATE},
    ]
    return torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY)


@torch.no_grad()
def _uncentred(trained: nn.Module, mean: Tensor) -> CandidateHead:
    """A copy that gives for `v` what `trained` gives for `v - mean`."""
    head = copy.deepcopy(trained).eval()
    assert isinstance(head, CandidateHead)
    head.proj_in.bias.sub_(head.proj_in.weight @ mean)
    head.proj_out.bias.sub_(mean)
    return head


def _endless_batches(examples: Sequence[Example]) -> Iterator[list[Example]]:
    while True:
        for indices in torch.randperm(len(examples)).split(_BATCH):
            yield [examples[index] for index in indices.tolist()]


def _logits(head: CandidateHead, examples: Sequence[Example]) -> Tensor:
    logits = head.infer([example.vectors for example in examples])
    return pad_sequence(logits, batch_first=True, padding_value=-torch.inf)


def _golds(examples: Sequence[Example]) -> Tensor:
    return pad_sequence([example.gold for example in examples], batch_first=True)


def _log_loss(logits: Tensor, golds: Tensor) -> Tensor:
    return -(logits.log_softmax(1).masked_fill(golds == 0, 0) * golds).sum(1)
