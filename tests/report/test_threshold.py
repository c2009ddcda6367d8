"""The automation threshold, on simulated jobs whose true accuracy is known."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from prefixscore._labels.threshold import Thresholds
from tests.report.conftest import judged

SIMULATIONS = 200
# A population of confidences, and for each shape the chance that such a pick is right.
CONFIDENCES = stats.beta.ppf((np.arange(400) + 0.5) / 400, 2, 0.4) / 2 + 0.5
SHAPES = {
    "calibrated": CONFIDENCES,
    "overconfident": CONFIDENCES**3,
    "just under the target": np.full(400, 0.945),
    "no better when sure": np.full(400, 0.8),
    "wrong when surest": np.where(CONFIDENCES > 0.99995, 0.7, CONFIDENCES),
    "a cliff": np.where(CONFIDENCES > 0.95, 0.97, 0.5),
    "good": 1 - (1 - CONFIDENCES) / 3,
}


def automation(values, right, rows=None, target=0.95):
    found = Thresholds()
    found.add(values, right, np.arange(len(values)) if rows is None else rows)
    return found.automation(target)


def simulate(shape, rows, questions=1, target=0.95):
    """The true accuracy and coverage of each simulated job's threshold; 1 and 0 if it has none.

    A row has up to `questions` questions, which are all right or all wrong.
    """
    draw, chances, outcomes = np.random.default_rng(rows), SHAPES[shape], []
    for _ in range(SIMULATIONS):
        drawn = draw.integers(len(CONFIDENCES), size=rows)
        right = draw.random(rows) < chances[drawn]
        own = np.repeat(np.arange(rows), draw.integers(1, questions + 1, rows))
        threshold = automation(CONFIDENCES[drawn][own], right[own], own, target)["threshold"]
        kept = np.greater_equal(CONFIDENCES, 2 if threshold is None else threshold)
        outcomes.append((chances[kept].mean() if kept.any() else 1, kept.mean()))
    return np.array(outcomes).T


@pytest.mark.parametrize("rows", [70, 300, 1000])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_threshold_keeps_its_promise(shape, rows):
    accuracy, _ = simulate(shape, rows)
    assert (accuracy >= 0.95).mean() >= 0.95


@pytest.mark.parametrize(
    ("shape", "questions", "target"),
    [("just under the target", 10, 0.95), ("overconfident", 10, 0.95), ("overconfident", 1, 0.8)],
)
def test_it_holds_for_questions_that_fail_together_and_other_targets(shape, questions, target):
    accuracy, _ = simulate(shape, 300, questions, target)
    assert (accuracy >= target).mean() >= 0.95


@pytest.mark.parametrize(
    ("shape", "rows"),
    [("good", 300), ("calibrated", 1000), ("overconfident", 1000), ("a cliff", 3000)],
)
def test_a_good_model_gets_most_of_the_coverage_that_it_could(shape, rows):
    accuracies = SHAPES[shape][::-1].cumsum() / np.arange(1, 401)
    best = (np.flatnonzero(accuracies >= 0.95)[-1] + 1) / 400
    _, coverage = simulate(shape, rows)
    assert coverage.mean() >= 0.75 * best


@pytest.mark.parametrize("rows", [1, 58, 59])
def test_the_fewest_rows_are_those_of_the_exact_bound(rows):
    found = automation(np.linspace(0.6, 0.9, rows), np.ones(rows, bool))
    bound = stats.binomtest(rows, rows, alternative="greater").proportion_ci().low
    assert (found["threshold"], found["rows_needed"]) == (0.6 if bound >= 0.95 else None, 59)


def test_one_sure_mistake_does_not_cost_a_good_model_its_threshold():
    found = automation(np.linspace(1, 0.5, 1000), np.arange(1000) > 0)
    assert found["coverage"] == 1


def test_a_jobs_threshold_and_coverage(jobs, report, cli):
    found, frame = report(jobs.first, "--target-accuracy", 0.8), judged(jobs.first)
    chosen = found["automation"]
    for point in [*found["coverage"], chosen]:
        kept = frame[frame["confidence"] >= point["threshold"]]["right"]
        assert (point["coverage"], point["accuracy"]) == approx((len(kept) / 1198, kept.mean()))
    assert 0 < chosen["judged"] == len(kept) < len(frame)
    assert stats.binomtest(int(kept.sum()), len(kept), 0.8, "greater").pvalue < 0.05
    assert f"{chosen['threshold']} or more" in cli("report", jobs.first, "--target-accuracy=.8").out
    for job, target, why in (
        (jobs.second, 0.95, "no threshold is shown"),
        (jobs.first, 0.999, "it takes at least 2,995 rows"),
        (jobs.first, 1, "no number of rows"),
    ):
        text = cli("report", job, "--target-accuracy", target).out
        assert f"this job cannot be automated: {why}" in text
