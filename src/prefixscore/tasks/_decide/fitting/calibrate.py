"""From held-out scores to probabilities, and to a threshold for each label."""

from typing import NamedTuple

import numpy as np

from prefixscore.tasks._decide.questions import MULTI
from prefixscore.tasks._decide.readout.spec import probabilities

_LEAST_SCALE = 1e-3  # scores that mislead are flattened, and never reversed
_MOST_STEPS, _CLOSE_ENOUGH = 50, 1e-6
_FEWEST_FOR_A_THRESHOLD = 5


class Calibrated(NamedTuple):
    log_loss: float
    scale: float
    bias: float


def calibrate(kind: str, scores: np.ndarray, gold: np.ndarray, offered: np.ndarray) -> Calibrated:
    """Platt's scaling. The arrays are [questions, options]; only `multi` has a bias."""
    terms = scores[..., None]
    if kind == MULTI:  # each option is a choice between yes and no
        yes = np.stack([scores[offered], np.ones(offered.sum())], 1)
        terms, gold = np.stack([yes, 0 * yes], 1), np.stack([gold[offered], 1 - gold[offered]], 1)
        offered = np.ones(gold.shape, bool)
    # Laplace's rule: a few questions that are all right do not show that none is ever wrong.
    gold = (len(gold) * gold + 2 * offered / offered.sum(1, keepdims=True)) / (len(gold) + 2)
    absent = np.where(offered, 0, -np.inf)
    loss, (scale, *bias) = _newton(terms, gold, absent)
    if scale < _LEAST_SCALE:
        scale = _LEAST_SCALE
        loss, bias = _newton(terms[..., 1:], gold, absent + scale * terms[..., 0])
    return Calibrated(loss, scale, sum(bias))


def fit_thresholds(
    predicted: np.ndarray, gold: np.ndarray, offered: np.ndarray, *, each: bool
) -> list[float]:
    """Those with the best F1: one for `each` column, or one for all."""
    shared = _best_cut(predicted[offered], gold[offered])
    if not each:
        return [shared]
    # The best F1 of a label that cannot be told comes from always saying it, hence the floor.
    return [
        max(_best_cut(own[rows], right[rows]), shared / 2)
        if right.sum() >= _FEWEST_FOR_A_THRESHOLD
        else shared
        for own, right, rows in zip(predicted.T, gold.T, offered.T, strict=True)
    ]


def _best_cut(predicted: np.ndarray, gold: np.ndarray) -> float:
    """Halfway between the last probability that is kept and the next."""
    if not gold.any():
        return 0.5
    values, places = np.unique(-predicted, return_inverse=True)
    f1 = np.bincount(places, gold).cumsum() / (np.bincount(places).cumsum() + gold.sum())
    return -float(np.append(values, 0)[f1.argmax() :][:2].mean())


def _newton(terms: np.ndarray, gold: np.ndarray, fixed: np.ndarray) -> tuple[float, list[float]]:
    """The least log loss of `softmax(terms @ factors + fixed)`, and those factors."""

    def loss_at(factors: np.ndarray) -> tuple[float, np.ndarray]:
        shares = probabilities("choice", terms @ factors + fixed)
        return -float((gold * np.log(shares.clip(1e-300))).sum()), shares

    factors = np.zeros(terms.shape[-1])
    loss, shares = loss_at(factors)
    for _ in range(_MOST_STEPS if len(factors) else 0):
        centred = terms - np.einsum("qo,qot->qt", shares, terms)[:, None]
        flat = centred.reshape(-1, len(factors))
        slope, curvature = -gold.ravel() @ flat, (flat.T * shares.ravel()) @ flat
        step = np.linalg.solve(curvature + 1e-9 * np.eye(len(factors)), slope)
        if slope @ step < _CLOSE_ENOUGH * len(gold):
            break
        while (tried := loss_at(factors - step))[0] > loss:
            step /= 2
        factors, (loss, shares) = factors - step, tried
    return loss, factors.tolist()
