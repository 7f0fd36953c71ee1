"""Python faces of the compiled kernels."""

from bbda.ops.assignment import prototype_loss, prototype_loss_and_gradient
from bbda.ops.selection import select_and_push

__all__ = ["prototype_loss", "prototype_loss_and_gradient", "select_and_push"]
