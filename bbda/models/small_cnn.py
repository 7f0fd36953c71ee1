"""The digits network of IterLNL, trained from scratch."""

from torch import nn

from bbda.errors import InputError
from bbda.images import Preprocessing

_DEFAULT_SIZE = 28
_MIN_SIZE = 16


class SmallCNN(nn.Sequential):
    """Two convolution blocks and one hidden layer: (B, 3, S, S) to (B, 500)."""

    num_features = 500

    def __init__(self, image_size: int) -> None:
        side = ((image_size - 4) // 2 - 4) // 2
        super().__init__(
            *_block(3, 20),
            *_block(20, 50),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(50 * side * side, self.num_features, bias=False),
            nn.BatchNorm1d(self.num_features),
            nn.ReLU(),
        )


def preprocessing(image_size: int | None) -> Preprocessing:
    size = image_size or _DEFAULT_SIZE
    if size < _MIN_SIZE:
        raise InputError(f"small-cnn needs an --image-size of at least {_MIN_SIZE}, not {size}.")
    return Preprocessing(size=size, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


def _block(in_channels: int, out_channels: int) -> list[nn.Module]:
    # ReLU commutes with max pooling, and has a quarter of the work after it.
    return [
        nn.Conv2d(in_channels, out_channels, 5, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.MaxPool2d(2),
        nn.ReLU(),
    ]
