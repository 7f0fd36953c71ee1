"""One optimisation step: eager, or replayed from a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bbda.training.optimiser import Optimiser
from bbda.training.students import Student
from bbda.training.world import World

Step = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(indices, fetched, clock) to the diagnostics. `clock` is (progress, learning rate)."""

_STEPS_BEFORE_CAPTURE = 3


class Objective(nn.Module):
    """A method's loss. All of its state is in parameters and buffers, which checkpoints hold."""

    student: Student
    curves: tuple[str, ...]
    """The names of the diagnostics that `forward` returns."""

    def gradients(
        self, indices: Tensor, view: Tensor, progress: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """The gradients by `student.trained` and then by the objective's own parameters, and one
        diagnostic for each of `curves`. It runs without autograd and must not synchronise.

        The mean of the ranks' losses is the loss of the whole batch.
        """
        raise NotImplementedError


def make_step(objective: Objective, optimiser: Optimiser, world: World) -> Step:
    view = objective.student.view

    def step(indices: Tensor, fetched: Tensor, clock: Tensor) -> Tensor:
        progress, learning_rate = clock.unbind()
        gradients, diagnostics = objective.gradients(indices, view(fetched), progress)
        optimiser.step(gradients, learning_rate)
        return diagnostics

    return _Captured(step) if world.device.type == "cuda" and world.size == 1 else step


class _Captured:
    """Runs a few steps eagerly, then replays one CUDA graph, which saves the launch overhead."""

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *arguments: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                diagnostics = self._step(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return diagnostics
        if self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._inputs = [argument.clone() for argument in arguments]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._diagnostics = self._step(*self._inputs)
        for static, argument in zip(self._inputs, arguments, strict=True):
            static.copy_(argument)
        self._graph.replay()
        return self._diagnostics
