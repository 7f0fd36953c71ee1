import numpy as np
import pytest
from scipy.stats import multinomial

from bbda.evaluation.verdict import Tally, estimate_gain, paired_interval


@pytest.mark.parametrize("pairs", [5, 20, 60])
def test_exact_coverage_over_a_grid_of_true_rates(pairs):
    outcomes = np.array(
        [(w, lost, pairs - w - lost) for w in range(pairs + 1) for lost in range(pairs + 1 - w)]
    )
    low, high = np.array([paired_interval(w, lost, pairs) for w, lost, _ in outcomes.tolist()]).T
    for win in range(1, 100, 7):
        for loss in range(1, 100 - win, 7):
            rates, gain = np.array([win, loss, 100 - win - loss]) / 100, (win - loss) / 100
            covering = outcomes[(low <= gain) & (gain <= high)]
            assert multinomial.pmf(covering, pairs, rates).sum() >= 0.945


def test_large_samples_give_the_normal_interval():
    margin = 1.96 * np.sqrt((0.4 - 0.2**2) / 10_000)
    assert paired_interval(3000, 1000, 10_000) == pytest.approx(
        (0.2 - margin, 0.2 + margin), abs=2e-4
    )


@pytest.mark.parametrize(
    ("wins", "losses", "verdict"), [(45, 5, "better"), (5, 45, "worse"), (28, 22, "undecided")]
)
def test_a_sample_is_scaled_to_the_folder(wins, losses, verdict):
    tally = Tally(images=1000, disagreements=300, labelled=60, wins=wins, losses=losses)
    gain = estimate_gain(tally, is_random_sample=True)
    assert gain.estimate == pytest.approx(0.3 * (wins - losses) / 60)
    assert -0.3 < gain.low < gain.estimate < gain.high < 0.3
    assert gain.verdict == verdict


def test_other_labels_assume_nothing_about_the_rest():
    tally = Tally(images=1000, disagreements=300, labelled=60, wins=60, losses=0)
    gain = estimate_gain(tally, is_random_sample=False)
    assert (gain.estimate, gain.verdict) == (None, "undecided")
    assert gain.low < (60 - 240) / 1000 and gain.high > 0.3


def test_identical_models_are_undecided():
    gain = estimate_gain(Tally(images=50, disagreements=0, labelled=0, wins=0, losses=0), False)
    assert (gain.estimate, gain.verdict) == (0, "undecided")
