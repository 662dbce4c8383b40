"""The next step for each reason code of an undecided row."""

from dataclasses import dataclass

from blindprobe.store.reason_code import ReasonCode


@dataclass(frozen=True)
class Remedy:
    action: str
    explanation: str  # a format string; `{images}` is the number of affected images, with its noun


REMEDIES: dict[str, Remedy] = {
    ReasonCode.POSITIVE_CONTROL_FAILED: Remedy(
        "Add one image of another class.",
        "No response of the model, to any image, met the goal, so the test of {images} could not have succeeded. Put "
        "an image that the model should classify differently among the images, or pass it with --starts DIRECTORY. If "
        "there is one already, check how the responses are parsed.",
    ),
    ReasonCode.CONSTANT_SCORES: Remedy(
        "Check that the scores depend on the image.",
        "On {images}, the perturbations did not change the scores. Disable any response cache, and check which field "
        "is read as the score.",
    ),
    ReasonCode.SCORE_DRIFT: Remedy(
        "Audit a fixed version of the model.",
        "On {images}, the scores of the clean image changed during the search.",
    ),
    ReasonCode.SCORE_TIE: Remedy(
        "Return the predicted label or unrounded scores.",
        "On {images}, a perturbation produced tied scores, which do not determine the prediction.",
    ),
    ReasonCode.UNPARSED_RESPONSE: Remedy(
        "Make the model respond with one class name.",
        "On {images}, a response named no single class. Change the prompt, or list that text with --refusal.",
    ),
    ReasonCode.TRANSIENT_REFUSALS: Remedy(
        "Check the service for overload.",
        "On {images}, the model refused queries that it classified when they were repeated.",
    ),
    ReasonCode.GOAL_UNOBSERVABLE: Remedy(
        "Return more of each response, or choose another goal.",
        "On {images}, the responses do not show whether the goal is met.",
    ),
    ReasonCode.IMAGE_ERROR: Remedy(
        "Repair or remove the unusable images.",
        "{images} could not be loaded; the warning gives the cause. Then run the same command.",
    ),
    ReasonCode.VICTIM_ERROR: Remedy(
        "Finish the audit.",
        "The model failed on {images}; the warning gives the cause. Fix that, then run the same command.",
    ),
    ReasonCode.ATTACK_ERROR: Remedy(
        "Fix the attack.",
        "It raised an error on {images}; the warning gives the cause. Then run the same command.",
    ),
    ReasonCode.FILE_MISSING: Remedy(
        "Regenerate the missing files.",
        "The adversarial example of {images} was deleted or modified. The same command searches again.",
    ),
}
