"""Fitting one readout on all its examples, and cross-validating the whole of that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prefixscore.tasks._decide.fitting.calibrate import calibrate, fit_thresholds
from prefixscore.tasks._decide.fitting.examples import Example
from prefixscore.tasks._decide.fitting.ridge import Ridge
from prefixscore.tasks._decide.questions import MULTI, Answer
from prefixscore.tasks._decide.readout.kernel import Block, Kernel, likeness
from prefixscore.tasks._decide.readout.spec import Readout, probabilities
from prefixscore.tasks._decide.readout.vectors import Vectors

_MIXES, _PENALTIES = (0.0, 0.3, 1.0), (0.01, 0.1, 1.0, 10.0)
_MOST_LANDMARKS, _FOLDS = 2048, 5


@dataclass(frozen=True)
class _Trial:
    """One setting: the fit on all rows, and each example's evidence by a fit without its state."""

    mix: float
    weights: Tensor
    held_out: np.ndarray


def train(
    readout: Readout, examples: Sequence[Example], named: Sequence[Vectors]
) -> tuple[Kernel, list[Answer]]:
    """The fitted readout, and for each example an answer that its own gold had no part in.

    `named` has each label's own text, read as a state. Each counts as an example of its label.
    """
    columns = [readout.columns(example.question) for example in examples]
    shape = len(examples), len(readout.labels) or max(map(len, columns))
    gold, offered = np.zeros(shape), np.zeros(shape, bool)
    for row, (example, own) in enumerate(zip(examples, columns, strict=True)):
        gold[row, own], offered[row, own] = example.gold, True
    vectors = [*(example.vectors for example in examples), *named]
    blocks = {name: _block([own[name] for own in vectors]) for name in readout.blocks}
    trials = list(_trials(readout, blocks, vectors, [e.state for e in examples], gold, offered))

    def chosen_by(rows: np.ndarray) -> tuple[Readout, _Trial, np.ndarray]:
        """The best setting by these examples alone, and its probabilities for all."""
        known = gold[rows], offered[rows]
        found = [calibrate(readout.type, trial.held_out[rows], *known) for trial in trials]
        (_, scale, bias), trial = min(zip(found, trials, strict=True), key=lambda one: one[0])
        fitted = replace(readout, mix=trial.mix, scale=scale, bias=bias)
        logits = np.where(offered, scale * trial.held_out + bias, -np.inf)
        predicted = probabilities(readout.type, logits)
        if readout.type == MULTI:
            thresholds = fit_thresholds(predicted[rows], *known, each=not readout.is_ranker)
            fitted = replace(fitted, thresholds=thresholds)
        return fitted, trial, predicted

    folds = np.unique([example.state for example in examples], return_inverse=True)[1] % _FOLDS
    answers = {}
    for fold in range(_FOLDS):
        fitted, _, predicted = chosen_by(folds != fold)
        for row in np.flatnonzero(folds == fold):
            question, shares = examples[row].question, predicted[row, columns[row]].tolist()
            answers[row] = question.answer(shares, fitted.thresholds_for(question))
    fitted, trial, _ = chosen_by(np.arange(len(examples)))
    kernel = Kernel(fitted, {name: blocks[name] for name in fitted.blocks}, trial.weights)
    return kernel, [answers[row] for row in sorted(answers)]


def _block(vectors: Sequence[np.ndarray]) -> Block:
    """Its landmarks are the same rows in every block."""
    rows = torch.from_numpy(np.concatenate(vectors))
    spread, mean = torch.std_mean(rows, 0)
    # In a dimension that barely varies, standardising would magnify nothing but rounding.
    usual = spread.median(-1, keepdim=True).values
    size = mean.abs().median(-1, keepdim=True).values
    block = Block(mean, spread.maximum(0.1 * usual + 1e-3 * size + 1e-12), torch.empty(0))
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_LANDMARKS])
    return block._replace(landmarks=block.directions(rows[chosen]).half().float())


def _trials(
    readout: Readout,
    blocks: dict[str, Block],
    vectors: Sequence[Vectors],
    states: list[str],
    gold: np.ndarray,
    offered: np.ndarray,
) -> Iterator[_Trial]:
    cosines = {name: block.cosines([v[name] for v in vectors]) for name, block in blocks.items()}
    among = {name: block.landmarks @ block.landmarks.T for name, block in blocks.items()}
    counts, named = offered.sum(1), len(vectors) - len(gold)
    if readout.is_ranker:  # a row for each option
        targets, groups = (
            torch.from_numpy(gold[offered])[:, None],
            np.repeat(states, counts).tolist(),
        )
    else:
        targets = torch.from_numpy(np.vstack([gold, np.eye(named, gold.shape[1])]))
        groups = [*states, *range(named)]
    for mix in (1.0,) if readout.is_ranker else _MIXES:
        shares = replace(readout, mix=mix).blocks
        rows = likeness(cosines, shares)
        if readout.is_ranker and readout.type != MULTI:  # a softmax ignores what options share
            for options in (*rows.split(counts.tolist()), *targets.split(counts.tolist())):
                options -= options.mean(0)
        ridge = Ridge(rows, likeness(among, shares), groups)
        for penalty in _PENALTIES:
            scores, held_out = ridge.held_out(targets, penalty).numpy(), np.zeros(gold.shape)
            held_out[offered] = (
                scores.ravel() if readout.is_ranker else scores[: len(gold)][offered]
            )
            yield _Trial(mix, ridge.weights(targets, penalty), readout.evidence(held_out))
