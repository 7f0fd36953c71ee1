import pytest
import torch

from bbda.methods.unknowns import separate
from bbda.models.heads import certainty
from bbda.settings.adaptation import UniversalSettings
from tests.methods.clusters import clustered, evidence_of, source_logits


def decisions(targets):
    return torch.where(certainty(targets) < 0.5, targets.shape[1], targets.argmax(dim=1))


@pytest.mark.parametrize("factor", [0.3, 1, 3])
@pytest.mark.parametrize(("known", "unknown"), [(2, 2), (3, 1), (8, 6), (5, 12), (2, 12)])
def test_unknown_clusters_are_found_at_any_calibration(known, unknown, factor):
    features, truth = clustered([50] * (known + unknown), seed=known)
    logits = factor * source_logits(truth, known, signal=4)
    found = decisions(separate(features, evidence_of(logits)))
    assert (found == truth.clamp(max=known)).float().mean() > 0.95


@pytest.mark.parametrize("factor", [0.3, 3])
@pytest.mark.parametrize("known", [2, 4, 12])
def test_nothing_is_rejected_when_nothing_is_unknown(known, factor):
    features, truth = clustered([50] * known, seed=known)
    found = decisions(separate(features, evidence_of(factor * source_logits(truth, known, 3))))
    assert (found == truth).float().mean() > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_source_is_read_from_its_averages(seed):
    features, truth = clustered([200] * 7, seed)
    evidence = evidence_of(source_logits(truth, 4, signal=0.8, bias=torch.tensor([1.0, 0, 0, 0])))
    right = [
        (decisions(separate(features, evidence, without)) == truth.clamp(max=4)).float().mean()
        for without in ((), ("denoising",))
    ]
    assert right[0] > 0.95 > 0.7 > right[1]


@pytest.mark.parametrize("without", [(), *((name,) for name in UniversalSettings.additions)])
@pytest.mark.parametrize("count", [2, 3, 9, 50])
@pytest.mark.parametrize("is_constant", [False, True])
def test_degenerate_targets_give_distributions(without, count, is_constant):
    torch.manual_seed(count)
    features, logits = torch.randn(count, 8), 30 * torch.randn(count, 4)
    if is_constant:
        features, logits = torch.ones_like(features), torch.zeros_like(logits)
    targets = separate(features, evidence_of(logits), without)
    assert targets.min() >= 0
    torch.testing.assert_close(targets.sum(dim=1), torch.ones(count))
