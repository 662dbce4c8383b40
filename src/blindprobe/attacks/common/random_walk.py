"""A greedy random walk over perturbations, shared by SimBA and PPBA."""

from collections.abc import Callable

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps, ask
from blindprobe.threat.goal import Outcome


class GreedyRandomWalk:
    """Holds a perturbation, and accepts a move only if it lowers the loss.

    In linf only the queried image is clipped. In l2 the perturbation itself is scaled into the ball.

    On 8-bit pixels an l2 move is smaller than one level, so quantization affects the loss as much as the move does. The
    walk therefore continues from the quantized image: a favorable rounding is kept, and cannot block later moves.
    """

    def __init__(self, problem: Problem, get_loss: Callable[[Outcome], float]) -> None:
        self._problem, self._get_loss = problem, get_loss
        self._delta = np.zeros_like(problem.image)
        self._loss = get_loss(problem.clean)

    def try_move(self, move: Array) -> Steps[float]:
        """Query the perturbation plus `move`, and return the loss decrease. Accept the move if that is positive."""
        problem = self._problem
        delta = self._delta + move
        is_scaled = not problem.metric.is_per_pixel
        if is_scaled and not problem.is_quantized:
            delta = problem.metric.within(delta, problem.eps)
        image = problem.project(problem.image + delta)
        outcome = yield from ask(image)
        loss = self._get_loss(outcome)
        loss_decrease = self._loss - loss
        if loss_decrease > 0:
            self._loss = loss
            self._delta = image - problem.image if is_scaled and problem.is_quantized else delta
        return loss_decrease
