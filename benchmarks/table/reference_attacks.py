"""The norm-bounded and minimum-norm black-box attacks of ART, Foolbox and torchattacks.

Each attacks a binary classifier derived from the goal, so that it supports every setting and has the same loss as the
built-in attacks.
"""

from collections.abc import Callable

import foolbox
import numpy as np
import torch
import torchattacks
from art.attacks.evasion import HopSkipJump, SquareAttack
from art.estimators.classification import BlackBoxClassifierNeuralNetwork

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from table.oracle import CountingOracle

ScoreFunction = Callable[[Array], Array]  # maps float32 NCHW images to (N, 2) scores; the clean image is of class 0


def run_torchattacks_square(oracle: CountingOracle) -> None:
    problem = oracle.problem
    torchattacks.Square(
        _FunctionModule(_make_score_function(oracle)).eval(),
        norm=problem.norm.capitalize(),
        eps=problem.eps,
        # The limit exceeds the budget, since torchattacks counts repeated queries and the oracle does not.
        n_queries=problem.threat.budget * 9 // 8,
        p_init=_get_initial_area_fraction(problem),
        seed=torch.initial_seed(),
    )(torch.tensor(_to_nchw(problem.image)), torch.tensor([0]))


def run_art_square(oracle: CountingOracle) -> None:
    problem = oracle.problem
    SquareAttack(
        _make_art_classifier(_make_score_function(oracle), problem),
        norm=_get_art_norm(problem),
        eps=problem.eps,
        max_iter=problem.threat.budget,
        p_init=_get_initial_area_fraction(problem),
        verbose=False,
    ).generate(_to_nchw(problem.image), np.eye(2)[:1])


def run_foolbox_hopskipjump(oracle: CountingOracle) -> None:
    problem = oracle.problem
    model = foolbox.PyTorchModel(_FunctionModule(_make_decision_function(oracle)).eval(), bounds=(0, 1))
    initial_image = None if problem.start is None else torch.tensor(_to_nchw(problem.start))
    # The default gamma gives probes that underflow in float32. This value is 10,000 at 224 px, as on public
    # leaderboards.
    attack = foolbox.attacks.HopSkipJumpAttack(steps=1000, constraint=problem.norm, gamma=problem.pixels.size / 15)
    try:
        attack.run(model, torch.tensor(_to_nchw(problem.image)), torch.tensor([0]), starting_points=initial_image)
    except ValueError as error:
        if "init_attack failed" not in str(error):
            raise


def run_art_hopskipjump(oracle: CountingOracle) -> None:
    problem = oracle.problem
    model = _make_art_classifier(_make_decision_function(oracle), problem)
    initial_image = None if problem.start is None else _to_nchw(problem.start)
    attack = HopSkipJump(model, targeted=True, norm=_get_art_norm(problem), max_iter=1000, verbose=False)
    attack.generate(_to_nchw(problem.image), np.eye(2)[1:], x_adv_init=initial_image)


def run_attack(name: str, oracle: CountingOracle, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)
    {
        "art-square": run_art_square,
        "torchattacks-square": run_torchattacks_square,
        "art-hopskipjump": run_art_hopskipjump,
        "foolbox-hopskipjump": run_foolbox_hopskipjump,
    }[name](oracle)


def _get_initial_area_fraction(problem: Problem) -> float:
    """Return the paper's `p_init` for undefended models. The libraries' default of 0.8 is for defended models."""
    return 0.05 if problem.norm == "linf" else 0.1


def _make_score_function(oracle: CountingOracle) -> ScoreFunction:
    """Return scores whose margin for class 0 grows with the loss, and is positive: only the oracle ends the attack."""

    def compute_margin(image: Array) -> float:
        if np.isnan(image).any():  # ART's l2 Square can divide by zero; reject the step without counting it
            return np.inf
        return float(np.logaddexp(0, oracle.query_image(image).loss)) + 0.01

    return lambda images: np.float32([[compute_margin(image), 0] for image in _to_nhwc(images)])


def _make_decision_function(oracle: CountingOracle) -> ScoreFunction:
    return lambda images: np.eye(2, dtype=np.float32)[
        [int(oracle.query_image(image).met) for image in _to_nhwc(images)]
    ]


class _FunctionModule(torch.nn.Module):
    def __init__(self, score_function: ScoreFunction) -> None:
        super().__init__()
        self.score_function = score_function
        self.dummy_parameter = torch.nn.Parameter(torch.zeros(1))  # torchattacks reads the device from a parameter

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.score_function(images.numpy()))


def _make_art_classifier(score_function: ScoreFunction, problem: Problem) -> BlackBoxClassifierNeuralNetwork:
    return BlackBoxClassifierNeuralNetwork(score_function, _to_nchw(problem.image).shape[1:], 2, clip_values=(0, 1))


def _get_art_norm(problem: Problem) -> float:
    return np.inf if problem.norm == "linf" else 2


def _to_nchw(image: Array) -> Array:
    return image.transpose(2, 0, 1)[None].copy()


def _to_nhwc(images: Array) -> Array:
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1), np.float32)
