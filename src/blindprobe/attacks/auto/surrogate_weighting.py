"""Uses the victim's scores to weight the surrogates, and to test whether it has the same patch grid as they do."""

import functools

import numpy as np

from blindprobe.attacks.auto.ensemble import SurrogateEnsemble
from blindprobe.attacks.auto.gradient_ascent import GradientAscent
from blindprobe.attacks.auto.margins import has_visible_loss
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.protocol import Steps, ask, run_in_background

_GRADIENTS_PER_QUERY = 3
_MAX_BUDGET_FRACTION = 0.25


def can_estimate_weights(ensemble: SurrogateEnsemble) -> bool:
    """Return whether the victim has deterministic scores, and the budget allows two queries per member."""
    problem = ensemble.problem
    is_within_budget = 2 * len(ensemble.members) <= _MAX_BUDGET_FRACTION * problem.planned_budget
    return (
        is_within_budget
        and problem.threat.access.has_scores
        and has_visible_loss(problem.clean)
        and not problem.threat.is_stochastic
    )


def estimate_weights(ensemble: SurrogateEnsemble, perturbation: Perturbation) -> Steps[None]:
    """Query a short ascent on each member alone, with and without crops, and weight the members by loss decrease."""
    yield from run_in_background(ensemble.enable_all_members)
    clean_outcome, radius = ensemble.problem.clean, perturbation.radius
    loss_decreases = {should_crop: np.zeros(len(ensemble.members)) for should_crop in (True, False)}
    for should_crop, member_decreases in loss_decreases.items():
        ensemble.should_crop = should_crop
        for index, member in enumerate(ensemble.members):
            ascent = GradientAscent(ensemble, radius, np.zeros(ensemble.problem.shape, np.float32))
            perturbation.replace_delta(
                (yield from run_in_background(functools.partial(ascent.run_steps, [member] * _GRADIENTS_PER_QUERY)))
            )
            outcome = yield from ask(perturbation.render_image(radius))
            if has_visible_loss(outcome):
                member_decreases[index] = max(clean_outcome.loss - outcome.loss, 0)
    should_crop = bool(loss_decreases[True].sum() >= loss_decreases[False].sum())
    ensemble.set_weights(loss_decreases[should_crop], should_crop=should_crop)
