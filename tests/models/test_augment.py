import numpy as np
import pytest
import torch

from bbda.images import Preprocessing, scan
from bbda.models.augment import RANDOMS_PER_IMAGE, plain_views, random_views
from bbda.models.pixels import load_pixels
from tests.images.pictures import encoded, picture, write


def coordinates(count, side=64):
    """Images whose red is the column and whose green is the row, each from 0 to 255."""
    ramp = torch.linspace(0, 255, side).round().to(torch.uint8)
    red, green = ramp.expand(side, side), ramp[:, None].expand(side, side)
    return torch.stack([red, green, red], dim=-1).repeat(count, 1, 1, 1)


def randoms(count):
    return torch.rand(count, RANDOMS_PER_IMAGE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [28, 224])
def test_plain_views_agree_with_prediction(tmp_path, size, device):
    images = scan(write(tmp_path, {"a.jpg": encoded(picture(size=(700, 400)), "JPEG")}))
    preprocessing = Preprocessing(size=size)
    pixels = torch.from_numpy(load_pixels(images, preprocessing, tmp_path / "cache")[0]).to(device)
    views = plain_views(pixels, size)
    assert np.abs(views[0].cpu().numpy() - preprocessing.pixels(images.file(0))).mean() < 1
    assert torch.equal(random_views(pixels, size, randoms(1).to(device), "none"), views)


def test_photo_views_are_crops_inside_the_image_and_half_are_flipped(device):
    views = random_views(coordinates(500).to(device), 56, randoms(500).to(device), "photo").cpu()
    assert views.shape == (500, 56, 56, 3)
    width = (views[:, 0, -1, 0] - views[:, 0, 0, 0]) / 255
    height = (views[:, -1, 0, 1] - views[:, 0, 0, 1]) / 255
    area, aspect = width.abs() * height, width.abs() / height
    assert 0.07 < area.min() < 0.12 and area.max() > 0.95
    assert 0.72 < aspect.min() < 0.8 and 1.25 < aspect.max() < 1.39
    assert 0.4 < (width < 0).float().mean() < 0.6
    # A crop that left the image would repeat its border.
    assert views[..., 0].diff(dim=2).abs().min() > 0 and views[..., 1].diff(dim=1).min() > 0


def test_glyph_views_move_a_little_and_never_flip():
    pixels = coordinates(200, 28)
    views = random_views(pixels, 28, randoms(200), "glyph")
    assert (views[:, 14, -5, 0] > views[:, 14, 5, 0]).all()
    movement = (views - pixels).abs().mean(dim=(1, 2, 3))
    assert movement.min() > 1 and movement.max() < 35
    centred = random_views(pixels, 28, torch.full((200, RANDOMS_PER_IMAGE), 0.5), "glyph")
    torch.testing.assert_close(centred, pixels.float(), atol=0.01, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("style", ["photo", "glyph", "none"])
def test_views_can_be_captured_in_a_cuda_graph(style):
    pixels, numbers = coordinates(4).cuda(), randoms(4).cuda()
    expected = random_views(pixels, 56, numbers.flip(0), style)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        views = random_views(pixels, 56, numbers, style)
    numbers.copy_(numbers.flip(0))
    graph.replay()
    assert torch.equal(views, expected)


@pytest.mark.parametrize(("corner", "flip"), [(0, False), (1, False), (1, True)])
def test_a_shifted_view_is_a_plain_crop(corner, flip):
    pixels = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    randoms = torch.tensor([[0.3, 0.6, corner, corner, flip]])
    crop = pixels[:, 8 * corner :, 8 * corner :][:, :56, :56].float()
    view = random_views(pixels, 56, randoms, "shift")
    torch.testing.assert_close(view, crop.flip(2) if flip else crop, atol=0.02, rtol=0)
