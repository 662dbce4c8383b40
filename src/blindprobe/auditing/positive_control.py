"""The positive control: a failed search shows robustness only if the test could have succeeded.

The evidence is a response of this victim, to any image, that the goal's evaluator accepts as a success for the image
whose search failed. A constant error message, a caption read as the class or sorted scores never supply one.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from blindprobe.arrays import Array
from blindprobe.attacks.problem import AttackLog, Problem
from blindprobe.attacks.unconstrained import search_without_constraint
from blindprobe.auditing.clean_evaluation import CleanEvaluation, create_evaluator
from blindprobe.auditing.context import RunContext
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.engine.accounting import TrialCounter, get_control_budget
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.control_search import find_adversarial_response
from blindprobe.engine.journal import Journal, QueryChannel
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import ImageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ScoreScale
from blindprobe.seeding import create_rng, derive_key
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.threat.ball import Ball
from blindprobe.threat.evaluator import GoalEvaluator
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.model import ThreatModel
from blindprobe.whitebox.gradient_attack import WhiteBoxTask, open_gradient_attack

CONTROL_PENDING_REASON = Reason(
    ReasonCode.POSITIVE_CONTROL_PENDING, "the query budget was exhausted, and the positive control has not run yet"
)
CONTROL_FAILED_REASON = Reason(
    ReasonCode.POSITIVE_CONTROL_FAILED,
    "no response of the model, to any image, met the goal, so this test could not have succeeded; check how "
    "responses are parsed, or pass one image of another class with --starts DIRECTORY",
)

_CONTROL_KEY = "positive control"  # Key of the positive control's response journal and random stream
_UNCONSTRAINED_BALL = Ball("linf", 1.0)
_MAX_STORED_RESPONSES = 64
_MAX_INITIAL_IMAGES = 16


class PositiveControl:
    """Collects responses as a run receives them, and searches for one where none of them meets an image's goal."""

    def __init__(self, context: RunContext, threat: ThreatModel, properties: VictimProperties) -> None:
        self._context, self._threat, self._properties = context, threat, properties
        # Responses by top label. For a stochastic victim, only `_repeated_responses` are evidence, because a single
        # response may be noise.
        self._single_responses: dict[str | None, Response] = {}
        self._repeated_responses: dict[str | None, Response] = {}
        self._found_responses: list[Response] = []  # Adversarial responses that the positive control's search found
        self._counter: TrialCounter | None = None
        self._log = AttackLog()

    def add_response(self, response: Response, *, is_repeated: bool) -> None:
        """Keep `response` as possible evidence. `is_repeated` means that a majority of repeats agreed with it."""
        responses = self._repeated_responses if is_repeated else self._single_responses
        with contextlib.suppress(VictimError):
            visible_scores = self._properties.schema.decode_response(response)
            if len(responses) < _MAX_STORED_RESPONSES and not visible_scores.is_refusal:
                responses.setdefault(visible_scores.top_label, response)

    def add_clean_response(self, clean_evaluation: CleanEvaluation) -> None:
        self.add_response(clean_evaluation.baseline.response, is_repeated=self._properties.is_stochastic)

    def has_passed(self, sample: Sample, clean_evaluation: CleanEvaluation) -> bool:
        """Return whether the responses received so far include evidence for `sample`. It sends no query."""
        responses = [*self._found_responses, *self._repeated_responses.values()]
        if not self._properties.is_stochastic:
            responses += [
                *self._single_responses.values(),
                *(response for _, response in self._context.auxiliary_queries.probe_history),
            ]
        if any(_is_adversarial_response(clean_evaluation.baseline.evaluator, response) for response in responses):
            return True
        if not self._threat.goal.is_targeted:
            return False
        # A target class may be unreachable, so the control passes if the victim lists that class and some response
        # meets the untargeted goal.
        has_target_class = not set(sample.target_labels).isdisjoint(
            self._properties.schema.decode_response(clean_evaluation.baseline.response).labels
        )
        evaluator = self._build_baseline(sample, clean_evaluation).evaluator
        return has_target_class and any(_is_adversarial_response(evaluator, response) for response in responses)

    def search_for_evidence(
        self, sample: Sample, clean_evaluation: CleanEvaluation, initial_images: Iterable[ImageSource | Array]
    ) -> QueryCoroutine[None]:
        """Look for evidence for `sample` in the stored clean queries, then with an attack that ignores the constraint.

        All calls share one budget. `initial_images` are images that may be of another class, which are tried first.
        """
        if self._counter and not self._counter.remaining_query_count:
            return
        baseline = self._build_baseline(sample, clean_evaluation)
        response = self._find_stored_response(baseline.evaluator)
        if response is None:
            problem = self._build_problem(clean_evaluation, baseline)
            candidates = itertools.islice(self._load_images(initial_images, clean_evaluation), _MAX_INITIAL_IMAGES)
            rng = create_rng(problem.run_seed, sample.seed_key, _CONTROL_KEY)
            search = search_without_constraint(
                problem, rng, candidates, self._run_gradient_attack(sample, clean_evaluation)
            )
            counter = self._get_counter(problem.threat.budget)
            response = yield from find_adversarial_response(
                search, clean_evaluation.preprocessed_image, baseline, self._properties, counter
            )
        if response is not None:
            self._found_responses.append(response)

    @property
    def _control_threat(self) -> ThreatModel:
        goal = self._threat.goal
        return replace(
            self._threat,
            ball=_UNCONSTRAINED_BALL,
            goal=GoalSpec("untargeted", None, goal.thresholds) if goal.is_targeted else goal,
            budget=get_control_budget(self._threat.budget),
            is_stochastic=self._properties.is_stochastic,
            has_surrogates=False,
        )

    def _build_baseline(self, sample: Sample, clean_evaluation: CleanEvaluation) -> CleanBaseline:
        """Return the clean image's baseline, with the untargeted goal in place of a targeted one."""
        class_names, schema = self._context.victim.info.class_names, self._properties.schema
        evaluator, _ = create_evaluator(
            sample, clean_evaluation.baseline.response, self._control_threat, schema, class_names
        )
        return replace(clean_evaluation.baseline, evaluator=evaluator)

    def _build_problem(self, clean_evaluation: CleanEvaluation, baseline: CleanBaseline) -> Problem:
        return Problem(
            clean_evaluation.preprocessed_image.clean_image,
            self._control_threat,
            baseline.evaluator.goal,
            baseline.evaluator.evaluate_response(baseline.response),
            loss_std=clean_evaluation.loss_deviation,
            run_seed=self._context.plan.options.seed,
            log=self._log,
        )

    def _get_counter(self, budget: int) -> TrialCounter:
        if self._counter is None:
            channel = (
                Journal(self._context.store, derive_key(_CONTROL_KEY))
                if self._context.victim.info.is_remote
                else QueryChannel()
            )
            self._counter = TrialCounter(budget, channel, self._log)
        return self._counter

    def _find_stored_response(self, evaluator: GoalEvaluator) -> Response | None:
        if self._properties.is_stochastic:
            return None
        store = self._context.store
        responses = (
            store.load_response(digest.hex(), sequence_number) for digest, sequence_number in store.list_clean_queries()
        )
        return next((response for response in responses if _is_adversarial_response(evaluator, response)), None)

    def _load_images(
        self, sources: Iterable[ImageSource | Array], clean_evaluation: CleanEvaluation
    ) -> Iterator[Array]:
        """Yield those of `sources` that can be read and have the clean image's shape."""
        for source in sources:
            with contextlib.suppress(ImageError):
                image = (
                    self._context.preprocess_image(
                        source, size_reference=clean_evaluation.preprocessed_image
                    ).clean_image
                    if isinstance(source, ImageSource)
                    else source
                )
                if image.shape == clean_evaluation.preprocessed_image.clean_image.shape:
                    yield image

    def _run_gradient_attack(self, sample: Sample, clean_evaluation: CleanEvaluation) -> Iterator[Array]:
        """Yield the white-box attack's example, if the victim has gradients and it finds one. It runs on demand."""
        schema, evaluator = self._properties.schema, self._build_baseline(sample, clean_evaluation).evaluator
        if schema.scale is ScoreScale.LABELS:
            return
        is_multi_label = schema.kind is OutputKind.MULTI_LABEL or not schema.has_probabilities
        victim, threat = self._context.victim, self._control_threat
        height, width, _ = clean_evaluation.preprocessed_image.clean_image.shape
        attack = open_gradient_attack(
            victim, threat, schema.scale.bounds, has_independent_scores=is_multi_label, image_size=(height, width)
        )
        if isinstance(attack, str):
            return
        objective = evaluator.goal.build_ranking_objective(schema.decode_response(clean_evaluation.baseline.response))
        task = WhiteBoxTask(
            clean_evaluation.preprocessed_image.clean_image,
            objective,
            lambda response: evaluator.evaluate_response(response).met,
            derive_key(_CONTROL_KEY),
        )
        for result in attack.run_tasks([task], self._context.scheduler.raise_if_stopped):
            if result.image is not None:
                yield result.image


def _is_adversarial_response(evaluator: GoalEvaluator, response: Response) -> bool:
    try:
        return evaluator.evaluate_response(response).met
    except VictimError:
        return False
