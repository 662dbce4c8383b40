"""The entry point of `auto`, which runs its stages in order."""

from dataclasses import dataclass

import numpy as np

from blindprobe.attacks.auto.initial_image_search import search_from_initial_image
from blindprobe.attacks.auto.margins import has_visible_loss
from blindprobe.attacks.auto.objectives import Objective, StallCriterion, can_target_be_unlisted, is_useful_warm_start
from blindprobe.attacks.auto.perturbation import PERTURBATION_TYPES
from blindprobe.attacks.auto.photometric_transforms import try_photometric_transforms
from blindprobe.attacks.auto.planner import SearchPlanner
from blindprobe.attacks.auto.portfolio import run_portfolio
from blindprobe.attacks.auto.transfer import create_ensemble, run_gradient_search, run_transfer_attack
from blindprobe.attacks.common.driver import observe_steps
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search, StartUse
from blindprobe.threat.model import ThreatModel

# With fraction=1.0, the gradient search before the photometric transforms always stops after `query_count` queries.
_PRE_TRANSFORM_STALL_CRITERION = StallCriterion(query_count=12, fraction=1.0)
# The gradient search resumes after the transforms if its total improvement exceeds this fraction of the remaining
# margin.
_MIN_RELATIVE_IMPROVEMENT = 0.05


@dataclass(frozen=True)
class Auto(Attack):
    """Runs the strongest search that the model's responses allow, and switches to another whenever it stalls.

    It first tries a transfer attack from the surrogates, and photometric transforms: brightness, blur, contrast and
    tints. An adversarially trained model is nearly linear inside the eps ball, so it fits a Gaussian process to all
    responses and queries along the estimated gradient. An undefended model is sensitive to textures, so it searches
    over blocks of stripes and refines them with small patches. If scores are missing, constant or falsified, both
    searches become decision-based (hard-label). A targeted attack then starts from an image of the target class, as it
    does when responses may omit that class.
    """

    needs = Needs(scores=False, start=True, minimises=True, norms=tuple(PERTURBATION_TYPES))

    def start_use(self, threat: ThreatModel) -> StartUse:
        if can_target_be_unlisted(threat):
            return StartUse.REQUIRED
        return StartUse.OPTIONAL if threat.goal.is_targeted else StartUse.UNUSED

    @property
    def uses_surrogates(self) -> bool:
        return True

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        planner = SearchPlanner(problem, rng)
        # Transfer runs first, because its first query succeeds against most networks.
        ensemble = warm_start = None
        if (yield from planner.should_use_surrogates()):
            ensemble = yield from create_ensemble(problem, rng)
        if ensemble:
            warm_start = yield from run_transfer_attack(ensemble, rng, planner.should_abandon_transfer)
        # A loss-based warm start means that the surrogates' gradients lowered the victim's loss.
        if ensemble and warm_start and warm_start.is_loss_based:
            yield from run_gradient_search(ensemble, warm_start, rng, _PRE_TRANSFORM_STALL_CRITERION)
        best_transform = yield from observe_steps(try_photometric_transforms(problem), planner.record_observations)
        if ensemble and warm_start and _should_continue_gradient_search(warm_start):
            yield from run_gradient_search(ensemble, warm_start, rng, ensemble.schedule.stall_criterion)

        is_target_visible = planner.should_prefer_gp and has_visible_loss(problem.clean) and warm_start is None
        if can_target_be_unlisted(problem.threat) and not is_target_visible:
            return (yield from search_from_initial_image(problem, warm_start, rng))
        if (
            warm_start is None
            and best_transform
            and is_useful_warm_start(best_transform)
            and not planner.should_prefer_gp
        ):
            warm_start = best_transform
        searches = yield from planner.schedule_searches(warm_start)
        return (yield from run_portfolio(searches, problem))


def _should_continue_gradient_search(warm_start: Objective) -> bool:
    return (
        not warm_start.is_loss_based
        or warm_start.total_improvement > _MIN_RELATIVE_IMPROVEMENT * warm_start.objective_value
    )
