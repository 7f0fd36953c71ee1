import pytest
import torch
from torch.nn import functional

from tests.methods.clusters import accuracy, clustered, evidence_of, refine, source_logits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("class_count", [2, 6])
def test_a_clear_source_is_not_overruled_by_blurred_features(seed, class_count):
    features, truth = clustered([150] * class_count, seed, noise=4)
    evidence = evidence_of(source_logits(truth, class_count, signal=4.5))
    source = accuracy(evidence.given, truth)
    assert accuracy(refine(features, evidence, without=["trust"]), truth) < source - 0.04
    assert accuracy(refine(features, evidence), truth) > source - 0.005


def test_a_clear_source_is_recognised_through_rounded_scores():
    features, truth = clustered([150] * 6, noise=4)
    answers = (2.8 * source_logits(truth, 6, signal=4.5)).softmax(dim=1).round(decimals=5)
    assert 0.05 < (answers.amax(dim=1) == 1).float().mean() < 0.3
    refined = refine(features, evidence_of(answers.log()))
    assert accuracy(refined, truth) > accuracy(answers, truth) - 0.02


def stock_scores(logits):
    return functional.one_hot(logits.argmax(dim=1)) * 0.85 + torch.tensor([0.06, 0.04, 0.03, 0.02])


def top_score_alone(logits):
    top = 0.9 + 0.05 * torch.rand(len(logits), 1)
    return torch.where(logits == logits.amax(dim=1, keepdim=True), top, (1 - top) / 3)


def saturated(logits):
    return (200 * logits).softmax(dim=1).round(decimals=2)


@pytest.mark.parametrize("reported", [stock_scores, top_score_alone, saturated])
def test_scores_without_margins_do_not_pass_for_clear(reported):
    features, truth = clustered([100] * 4, noise=1.5)
    answers = reported(source_logits(truth, 4, signal=1.5))
    assert accuracy(answers, truth) < 0.75
    assert accuracy(refine(features, evidence_of(answers.log())), truth) > 0.95
