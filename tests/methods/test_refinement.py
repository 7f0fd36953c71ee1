import pytest
import torch
from torch.nn import functional

from tests.methods.clusters import accuracy, clustered, evidence_of, refine, source_logits

SEEDS = range(3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_biased_source_is_corrected(seed):
    features, truth = clustered([60] * 6, seed)
    logits = source_logits(truth, 6, bias=torch.tensor([2.5, 0, 0, 0, 0, -1.5]))
    assert accuracy(logits, truth) < 0.55
    assert accuracy(refine(features, evidence_of(logits)), truth) > 0.97


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sizes", [[80, 80, 80] + [0] * 9, [200, 100, 50, 25, 12, 10]])
def test_absent_and_rare_classes_are_not_inflated(seed, sizes):
    features, truth = clustered(sizes, seed)
    refined = refine(features, evidence_of(source_logits(truth, len(sizes), signal=2.5)))
    assert accuracy(refined, truth) > 0.96


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sizes", [[60, 30, 10, 3, 2, 1, 1], [1] * 12])
def test_a_right_source_is_left_alone(seed, sizes):
    features, truth = clustered(sizes, seed, noise=1.3)
    logits = source_logits(truth, len(sizes), signal=9)
    assert accuracy(refine(features, evidence_of(logits)), truth) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_classes_that_cut_across_the_clusters_survive(seed):
    features, _ = clustered([20] * 40, seed, noise=0.5)
    truth = torch.randint(3, (len(features),))
    faint_trace = functional.one_hot(truth) + 0.2 * torch.randn(len(truth), 3)
    features = torch.cat([features, faint_trace], dim=1)
    logits = source_logits(truth, 3, signal=2)
    assert accuracy(refine(features, evidence_of(logits)), truth) > accuracy(logits, truth)


def test_unanswered_images_take_their_neighbours_labels():
    features, truth = clustered([60] * 5)
    answered = torch.rand(len(truth)) < 0.15
    refined = refine(features, evidence_of(source_logits(truth, 5, signal=3), answered))
    assert accuracy(refined[~answered], truth[~answered]) > 0.97


def test_the_source_calibration_changes_nothing():
    features, truth = clustered([40] * 5, noise=2)
    logits = source_logits(truth, 5)
    plain, doubled = (refine(features, evidence_of(logits * factor)) for factor in (1, 2))
    torch.testing.assert_close(plain, doubled, atol=0.01, rtol=0)


@pytest.mark.parametrize("without", [(), ("prior",), ("graph",), ("centroids",), ("trust",)])
@pytest.mark.parametrize("count", [2, 3, 9, 50])
@pytest.mark.parametrize("is_constant", [False, True])
def test_degenerate_targets_give_distributions(without, count, is_constant):
    torch.manual_seed(count)
    features, logits = torch.randn(count, 8), 30 * torch.randn(count, 4)
    if is_constant:
        features, logits = torch.ones_like(features), torch.zeros_like(logits)
    refined = refine(features, evidence_of(logits), without)
    assert refined.min() >= 0
    torch.testing.assert_close(refined.sum(dim=1), torch.ones(count))
