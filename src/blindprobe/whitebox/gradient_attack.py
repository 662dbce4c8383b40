"""The entry point of the white-box attack: a batched search over many images with the victim's own gradients."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from blindprobe.arrays import Array
from blindprobe.errors import NoGradientsError, UsageError, VictimError, summarize_error
from blindprobe.extras import require_modules
from blindprobe.responses.response import Response
from blindprobe.seeding import create_rng
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.victims.base import Victim
from blindprobe.victims.class_name_wrapper import ClassNameWrapper
from blindprobe.victims.local.network import NetworkVictim
from blindprobe.whitebox.apgd import Evaluation, GradientCoroutine
from blindprobe.whitebox.evidence import RobustnessEvidence
from blindprobe.whitebox.loss import Loss
from blindprobe.whitebox.search import search_image

if TYPE_CHECKING:
    from blindprobe.whitebox.model import WhiteBoxModel


@dataclass(frozen=True, eq=False)
class WhiteBoxTask:
    clean_image: Array  # the model's input crop: uint8, or float32 under `--pixels float`
    objective: RankingObjective
    is_adversarial: Callable[[Response], bool]  # whether a response satisfies the attack goal
    seed: str  # derived from the run's seed and the image's key


@dataclass(frozen=True, eq=False)
class WhiteBoxResult:
    task: WhiteBoxTask
    image: Array | None = None  # an adversarial example within eps, confirmed by the victim
    failure_reason: str | None = None  # why the search is inconclusive; the image does not count as robust
    has_gradient_defect: bool = False  # the model's gradients caused the failure, so a retry would fail too


class GradientAttack:
    def __init__(self, victim: Victim, threat: ThreatModel, model: WhiteBoxModel) -> None:
        self._victim, self._threat, self._model = victim, threat, model

    def run_tasks(
        self, tasks: Iterable[WhiteBoxTask], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[WhiteBoxResult]:
        """Yield a result for each task as it finishes. `tasks` is consumed lazily, as slots in the batch become free.

        `before_step` is called before each batch, and may raise an exception to abort the attack.
        """
        pending_searches = (_ImageSearch(task, self._threat) for task in tasks)
        active_searches: list[_ImageSearch] = []
        while True:
            active_searches += itertools.islice(pending_searches, max(self._model.batch_size - len(active_searches), 0))
            if not active_searches:
                return
            before_step()
            results = self._run_batch_step(active_searches)
            active_searches = [
                search for search, result in zip(active_searches, results, strict=True) if result is None
            ]
            yield from filter(None, results)

    def _run_batch_step(self, searches: list[_ImageSearch]) -> list[WhiteBoxResult | None]:
        try:
            evaluations = self._model.evaluate_requests([search.request for search in searches])
        # The user's model may raise any exception type. Only the image that caused it must fail.
        except Exception as error:
            if len(searches) == 1:
                failure_reason = f"the model's gradient failed ({summarize_error(error)})"
                has_defect = isinstance(error, NoGradientsError)
                return [WhiteBoxResult(searches[0].task, failure_reason=failure_reason, has_gradient_defect=has_defect)]
            return [self._run_batch_step([search])[0] for search in searches]
        return [self._advance_search(*pair) for pair in zip(searches, evaluations, strict=True)]

    def _advance_search(self, search: _ImageSearch, evaluation: Evaluation) -> WhiteBoxResult | None:
        image, _ = search.request
        try:
            if search.is_attacking:
                search.evidence.add_evaluation(image, evaluation)
                response = Response.from_score_vector(evaluation.scores)
                if search.task.is_adversarial(response) and self._is_adversarial_on_victim(search.task, image):
                    return WhiteBoxResult(search.task, image)
            search.request = search.coroutine.send(evaluation)
        except VictimError as error:
            return WhiteBoxResult(search.task, failure_reason=str(error))
        except StopIteration:
            return self._finalize_search(search)
        return None

    def _finalize_search(self, search: _ImageSearch) -> WhiteBoxResult:
        """Return the result of a search that found no adversarial example. Robustness requires valid evidence."""
        try:
            defect = search.evidence.find_defect(self._model.query_victim)
        except Exception as error:  # the user's model may raise any exception type
            return WhiteBoxResult(
                search.task, failure_reason=f"the model failed on a candidate ({summarize_error(error)})"
            )
        return WhiteBoxResult(search.task, failure_reason=defect, has_gradient_defect=defect is not None)

    def _is_adversarial_on_victim(self, task: WhiteBoxTask, image: Array) -> bool:
        """Confirm `image` on the victim, whose runtime may round differently from torch."""
        ball = self._threat.ball
        (response,) = self._victim.query_images(image[None])
        return (
            isinstance(response, Response)
            and task.is_adversarial(response)
            and ball.contains_distance(ball.compute_distance(image, task.clean_image))
        )


class _ImageSearch:
    def __init__(self, task: WhiteBoxTask, threat: ThreatModel) -> None:
        self.task = task
        self.evidence = RobustnessEvidence(task.clean_image)
        self.is_attacking = True  # False once `request` holds a noise sample instead of a candidate
        self.coroutine = self._generate_steps(threat)
        self.request = next(self.coroutine)

    def _generate_steps(self, threat: ThreatModel) -> GradientCoroutine[None]:
        task, rng = self.task, create_rng(self.task.seed, "ceiling")
        yield from search_image(task.clean_image, task.objective, threat.ball, rng)
        self.is_attacking = False
        yield from self.evidence.measure_noise_response(Loss(task.objective), rng)


def open_gradient_attack(
    victim: Victim,
    threat: ThreatModel,
    score_range: tuple[float, float] | None = None,
    *,
    has_independent_scores: bool = False,
    image_size: tuple[int, int] | None = None,
) -> GradientAttack | str:
    """Return the white-box attack on `victim`, or the reason why it cannot run.

    See `ScoreFormat` for `score_range` and `has_independent_scores`, and `WhiteBoxModel` for `image_size`.
    """
    network = _get_network(victim)
    if network is None or get_unsupported_reason(victim, threat):
        return get_unsupported_reason(victim, threat)
    try:
        require_modules("torch", "torch", "onnx")
        from blindprobe.whitebox.logits import ScoreFormat
        from blindprobe.whitebox.model import WhiteBoxModel

        model = WhiteBoxModel(network, ScoreFormat(score_range, has_independent_scores), image_size)
    except (NoGradientsError, UsageError) as error:
        return str(error)
    return GradientAttack(victim, threat, model)


def get_unsupported_reason(victim: Victim, threat: ThreatModel) -> str:
    """Return why the white-box attack cannot run, or "". Only checks that load nothing are made."""
    if _get_network(victim) is None:
        return "a service has no gradients" if victim.info.is_remote else "a function has no gradients"
    if threat.pixels.jpeg_quality is not None:
        return "JPEG compression has no gradient"
    return "it requires a fixed --eps, not --eps min" if threat.ball.is_minimizing else ""


def has_model_weights(victim: Victim) -> bool:
    """Return whether `victim` is a local network, as opposed to a function or a service."""
    return _get_network(victim) is not None


def _get_network(victim: Victim) -> NetworkVictim | None:
    unwrapped_victim = victim.inner_victim if isinstance(victim, ClassNameWrapper) else victim
    return unwrapped_victim if isinstance(unwrapped_victim, NetworkVictim) else None
