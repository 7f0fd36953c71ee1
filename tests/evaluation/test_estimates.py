"""The statistics against simulated folders, including models whose confidence misleads."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from bbda.evaluation.draws import post_stratified
from bbda.evaluation.review_plan import interleaved
from bbda.evaluation.sample import Sample
from bbda.evaluation.strata import LEFT_OUT, stratify
from bbda.evaluation.thresholds import GradedSample, lowest_threshold
from bbda.evaluation.verdict import estimate_gain
from tests.evaluation.made_runs import predictions_of

SIZE, REPEATS = 1_500, 500
EVERY = np.ones(SIZE, dtype=bool)
RANKS = np.linspace(0, 1, SIZE)  # confidence rises with the row
ERROR_RATES = {
    "informative": 0.7 * (1 - RANKS) ** 3,
    "useless": np.full(SIZE, 0.15),
    "backwards": 0.45 * RANKS**2,
    "nearly perfect": np.full(SIZE, 0.02),
}


def models(error_rates, random):
    """The true class is 0. The source repeats the model, but for a fifth of the images."""
    adapted = 1 * (random.random(SIZE) < error_rates)
    source = np.where(random.random(SIZE) < 0.2, random.choice([0, 2], SIZE), adapted)
    source = replace(predictions_of(source), class_probability=random.random(SIZE))
    return predictions_of(adapted), source


def samples(kind, adapted, source, count, random):
    strata = stratify(adapted, source, EVERY)
    for _ in range(REPEATS):
        order = random.permutation(SIZE)
        order = interleaved(strata, order) if kind == "review" else order
        labelled = np.bincount(order[:count], minlength=SIZE) > 0
        if kind == "reweighted":
            yield post_stratified(adapted, source, EVERY, labelled)
        else:
            yield (
                Sample(strata.of_image, labelled)
                if kind == "review"
                else Sample.plain(EVERY, labelled)
            )


@pytest.mark.parametrize(("kind", "count"), [("review", 6), ("review", 60), ("reweighted", 60)])
@pytest.mark.parametrize("confidence", ERROR_RATES)
def test_intervals_cover_the_truth_whatever_the_confidence_is_worth(confidence, kind, count):
    random = np.random.default_rng(0)
    adapted, source = models(ERROR_RATES[confidence], random)
    correct, truth = adapted.best_class == 0, np.zeros(SIZE, int)
    true_gain, covered = correct.mean() - (source.best_class == 0).mean(), []
    for sample in samples(kind, adapted, source, count, random):
        low, high = sample.interval(correct[sample.rows])
        gain = estimate_gain(adapted, source, truth, sample, is_random=True)
        covered.append((low <= correct.mean() <= high, gain.low <= true_gain <= gain.high))
    assert np.mean(covered, axis=0).min() >= 0.925


def test_a_review_is_narrower_than_a_plain_sample():
    random = np.random.default_rng(0)
    adapted, source = models(ERROR_RATES["informative"], random)
    review, plain = (
        np.mean([np.ptp(s.interval(adapted.best_class[s.rows] == 0)) for s in drawn])
        for drawn in (samples(kind, adapted, source, 60, random) for kind in ("review", "plain"))
    )
    assert (review / plain) ** 2 < 0.85


@pytest.mark.parametrize("seed", range(20))
def test_strata_hold_each_eligible_image_once_and_never_mix_disagreements(seed):
    random = np.random.default_rng(seed)
    size = random.integers(1, 40)
    adapted, source = random.integers(2, size=size), random.integers(-1, 2, size=size)
    eligible = (random.random(size) < 0.7) | (np.arange(size) == 0)
    strata = stratify(predictions_of(adapted), predictions_of(source), eligible)
    assert ((strata.of_image != LEFT_OUT) == eligible).all()
    assert strata.review_shares.sum() == pytest.approx(1)
    differs = (source >= 0) & (source != adapted)
    assert not set(strata.of_image[differs & eligible]) & set(strata.of_image[~differs & eligible])
    assert sorted(interleaved(strata, random.permutation(size))) == list(np.flatnonzero(eligible))


@pytest.mark.parametrize(("kind", "count"), [("plain", 60), ("plain", 500), ("review", 300)])
def test_a_model_that_just_misses_the_precision_is_rarely_promised_it(kind, count):
    random, correct = np.random.default_rng(0), np.arange(SIZE) % 19 != 18
    adapted = predictions_of(1 * ~correct)
    issued = [
        lowest_threshold([GradedSample.of(adapted, np.zeros(SIZE), sample)], 0.95) is not None
        for sample in samples(kind, adapted, models(0, random)[1], count, random)
    ]
    assert 0 < np.mean(issued) <= 0.1


@pytest.mark.parametrize("count", [44, 46])
def test_the_fewest_labels_are_those_of_the_binomial_test(count):
    correct = np.ones(count, dtype=bool)
    threshold = lowest_threshold(
        [
            GradedSample.of(
                predictions_of([0] * count), np.zeros(count), Sample.plain(correct, correct)
            )
        ],
        0.95,
    )
    assert (threshold is not None) == (binom.cdf(0, count, 0.05) < 0.1)


def test_images_with_the_same_confidence_are_accepted_together_or_not_at_all():
    correct, every = np.arange(200) < 150, np.ones(200, dtype=bool)
    model = replace(predictions_of(1 * ~correct), class_probability=np.ones(200))
    assert (
        lowest_threshold([GradedSample.of(model, np.zeros(200), Sample.plain(every, every))], 0.95)
        is None
    )
