"""The warning that new images are unlike the run's."""

import numpy as np
import pytest
import torch

import bbda
from bbda.models.familiarity import SeenImages


def test_the_model_file_alone_warns_of_unfamiliar_images(run):
    model = bbda.load(run.folder / "model.safetensors")
    random = np.random.default_rng(1)
    more_of_the_same = random.normal((220, 30, 30), 25, (20, 20, 24, 3)).clip(0, 255)
    assert not model.predict(more_of_the_same.astype(np.uint8)).warnings
    dark = random.integers(0, 30, (20, 20, 24, 3))
    (warning,) = model.predict(dark).warnings
    assert "unlike those that the run saw" in warning


def test_a_huge_batch_is_judged_by_a_sample_but_names_the_farthest_of_all(run):
    model = bbda.load(run)
    familiar = model.features_of(run.target_dir)[1].repeat(200, 1)
    assert not model.predict(familiar).warnings
    strange = torch.randn(familiar.shape, generator=torch.Generator().manual_seed(0))
    farthest = int(model.seen.distances(strange).argmax())
    assert f"The farthest is {farthest}." in model.predict(strange).warnings[0]


@pytest.mark.parametrize("batch_size", [1, 10, 200])
def test_false_alarms_are_rare_and_a_shift_is_found(batch_size):
    generator = torch.Generator().manual_seed(batch_size)

    def draw(centres, count):
        chosen = centres[torch.randint(len(centres), (count,), generator=generator)]
        return chosen + 0.5 * torch.randn(chosen.shape, generator=generator)

    own, other = torch.randn(2, 6, 32, generator=generator)
    seen = SeenImages.fit(draw(own, 800))

    def warning_rate(centres):
        batches = seen.distances(draw(centres, 300 * batch_size)).split(batch_size)
        return np.mean([seen.far_share_if_unfamiliar(batch) is not None for batch in batches])

    assert warning_rate(own) <= 0.03 and warning_rate(other) >= 0.97
