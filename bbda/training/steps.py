"""One optimisation step: eager, or replayed from a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
    """The names of the diagnostics that `gradients` returns."""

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
    """Runs a few steps eagerly, then replays one CUDA graph, which saves the launch overhead.

    A step that waits for the GPU cannot be captured, and stays eager. Some backbones wait, and so
    do the operators when they lack their CUDA kernels.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._calls, self._waits = step, 0, False
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *arguments: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            return self._warm_up(arguments)
        if self._waits:
            return self._step(*arguments)
        if self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._inputs = [argument.clone() for argument in arguments]
            # In the default mode, any other thread that used the GPU would break the capture.
            with torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                self._diagnostics = self._step(*self._inputs)
        for static, argument in zip(self._inputs, arguments, strict=True):
            static.copy_(argument)
        self._graph.replay()
        return self._diagnostics

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Tensor:
        """The last call decides whether the step waits, since the first also sets things up."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _warning_of_waits() as caught:
            diagnostics = self._step(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._waits = any("called a synchronizing" in str(each.message) for each in caught)
        return diagnostics


@contextmanager
def _warning_of_waits() -> Iterator[list[warnings.WarningMessage]]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(before)
