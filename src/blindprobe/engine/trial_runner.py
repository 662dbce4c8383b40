"""Run trials in the current process. `TrialSpec` and `TrialResult` are picklable, so the process may be a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack
from blindprobe.attacks.surrogate import AttackResources, LabelInfo, Surrogate
from blindprobe.engine.accounting import TrialCounter
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.journal import QueryChannel
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.trial import Trial, TrialResult
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import BlindprobeError, RunAborted
from blindprobe.seeding import create_rng
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import Status
from blindprobe.victims.base import Victim
from blindprobe.victims.error_redaction import redact_credentials


@dataclass(frozen=True)
class TrialSpec:
    attack: str  # the value of `--attack`
    seed_key: str  # identifies the image in the random seed
    problem: Problem
    baseline: CleanBaseline
    properties: VictimProperties
    frame: Array
    should_reverify: bool  # verify the saved example with repeated queries before searching


@dataclass(frozen=True)
class TrialEnvironment:
    """The resources of the run that a trial needs and that cannot be pickled for a worker."""

    example_path: Path  # where the adversarial example is saved
    open_channel: Callable[[], QueryChannel]  # each new channel replays from the trial's first query
    load_class_images: Callable[[str, int], list[Array]]


type RunTrial = Callable[[TrialSpec, TrialEnvironment], QueryCoroutine[TrialResult]]


@dataclass(frozen=True)
class TrialRunner:
    victim: Victim
    attacks: Mapping[str, Attack]
    surrogates: Sequence[Surrogate]
    labels: LabelInfo

    def run_trial(self, spec: TrialSpec, environment: TrialEnvironment) -> QueryCoroutine[TrialResult]:
        """Run the trial `spec`. Every exception except `RunAborted` becomes a result with the status `error`."""
        preprocessed_image = PreprocessedImage(spec.frame, self.victim, spec.problem.threat.pixels)
        problem = replace(
            spec.problem,
            pixels=preprocessed_image.clean_image,  # read-only, unlike an array unpickled from another process
            gradient=self._create_gradient_function(spec.problem),
            resources=AttackResources(
                self.surrogates,
                environment.load_class_images,
                self.victim.info.class_names.get_display_name,
                self.labels,
            ),
        )
        counter = TrialCounter(problem.threat.budget, environment.open_channel(), problem.log)
        counter.cache_response(spec.baseline.image, spec.baseline.response)
        trial = Trial(
            self.attacks[spec.attack],
            problem,
            spec.baseline,
            spec.properties,
            counter,
            preprocessed_image,
            environment.example_path,
        )
        rng = create_rng(problem.run_seed, spec.seed_key, spec.attack)
        try:
            return (yield from trial.run_attack(rng, should_reverify=spec.should_reverify))
        except RunAborted:
            raise
        except BlindprobeError as error:
            return TrialResult(Status.ERROR, Reason.from_error(error), problem.log)
        except Exception as error:  # a user-defined attack may raise anything, which must fail only this image
            message = f"the attack crashed: {type(error).__name__}: {redact_credentials(str(error))}"
            return TrialResult(Status.ERROR, Reason(ReasonCode.ATTACK_ERROR, message), problem.log)

    def _create_gradient_function(self, problem: Problem) -> Callable[[Array], Array] | None:
        """Return a function from an image to the gradient of the attack's loss, or None without white-box access."""
        if not problem.threat.has_gradients:
            return None
        sign = -1 if problem.is_targeted else 1
        return lambda image: sign * self.victim.compute_gradient(image, problem.goal.labels)
