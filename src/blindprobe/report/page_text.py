"""Sentences of the HTML report. The title must be understandable without knowledge of adversarial examples."""

from blindprobe.arrays import MAX_LEVEL
from blindprobe.formatting import format_count, format_number
from blindprobe.report.api import Results
from blindprobe.report.verdict import (
    VerdictKind,
    classify_verdict,
    describe_changed_predictions,
    describe_white_box_results,
    format_decided_images,
    is_positive_control_decisive,
)
from blindprobe.results.convergence import find_curve_quantile
from blindprobe.results.metrics import Metrics
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Status
from blindprobe.threat.norms import format_distance

# Largest linf eps that the report calls hard to see. There is no l2 equivalent, since the visibility of an l2
# perturbation depends on the image size.
_MAX_IMPERCEPTIBLE_EPS = 8 / MAX_LEVEL


def format_subtitle(metrics: Metrics) -> str:
    if not metrics.white_box_successes:
        return ""
    suffix = " more" if metrics.broken_count else ""
    return f"A white-box attack, which uses the weights, succeeded on {len(metrics.white_box_successes):,}{suffix}"


def format_title(results: Results) -> str:
    metrics = results.metrics
    image_count_text = format_decided_images(metrics)
    match classify_verdict(metrics):
        case VerdictKind.BROKEN:
            attack_phrase = "A white-box attack" if results.record.white_box_attacks else "An outside attack"
            return f"{attack_phrase} on this model succeeded on {metrics.broken_count:,} of {image_count_text}"
        case VerdictKind.MEASURED:
            median_distance, rate = find_curve_quantile(metrics.decided_subset.eps_curve_lower_bound, 0.5)
            eps = format_distance(median_distance, results.record.threat.ball.norm)
            return (
                f"An attack with perturbations of at most {eps} succeeded on "
                f"{round(rate * metrics.decided_count):,} of {image_count_text}"
            )
        case VerdictKind.HELD:
            attacks_phrase = "Black-box attacks" if metrics.white_box_successes else "The attacks"
            return (
                f"{attacks_phrase} on this model failed on "
                f"{'all ' if metrics.eligible_count > 1 else ''}{image_count_text}"
            )
        case VerdictKind.REFUSED:
            return (
                f"No attack succeeded, but the model could be forced to refuse {metrics.abstained_count:,} of "
                f"{image_count_text}"
            )
        case VerdictKind.UNDECIDED if is_positive_control_decisive(metrics):
            return "No response of the model met the goal, so this test could not have succeeded"
        case VerdictKind.UNDECIDED if metrics.counts[Status.BLOCKED]:
            return "The service blocked the audit, which does not show that the model is robust"
        case VerdictKind.UNDECIDED:
            return "No successful attack was verified, but the audit does not show that the model is robust"
    return "No image could be tested"


def describe_method(results: Results) -> str:
    """Return a paragraph about the threat model and the white-box results."""
    record = results.record
    if record.threat.ball.is_minimizing:
        perturbation_size_text = "as little as possible"
    elif record.threat.ball.metric.is_per_pixel:
        perturbation_size_text = (
            f"by up to {format_number(record.threat.effective_eps * MAX_LEVEL)} of {MAX_LEVEL} intensity levels per "
            "pixel (linf epsilon)"
        )
        if record.threat.effective_eps <= _MAX_IMPERCEPTIBLE_EPS:
            perturbation_size_text += ", which is hard to see,"
    else:
        perturbation_size_text = f"by an l2 distance (epsilon) of up to {format_number(record.threat.effective_eps)}"
    access = "white-box access to the gradients" if record.white_box_attacks else "black-box access"
    sentences = [
        f"The attack perturbed each image {perturbation_size_text} {record.threat.goal.description}.",
        f"It had {access}, saw {record.threat.access}, and sent at most "
        f"{format_count(record.threat.budget, 'query', 'queries')} per image.",
    ]
    if record.surrogates:
        sentences.append("It could also use surrogate models, as a real attacker would.")
    return " ".join(
        [*sentences, *describe_changed_predictions(results.metrics), *describe_white_box_results(results.metrics)]
    )


def describe_missing_rate(metrics: Metrics) -> str:
    """Return why the class with these `metrics` has no decided image."""
    if not metrics.image_count:
        return "not reached"
    if metrics.eligible_count:
        return "undecided"
    return "not attacked: misclassified" if metrics.applicable_count else "not attacked: goal not applicable"


def describe_sampling(record: RunRecord) -> str:
    """Return a phrase with the run's image count and the size of the dataset."""
    if record.dataset_size is None:
        return f"{record.image_count:,} of those"
    if record.dataset_size == record.image_count:
        return f"all {record.image_count:,}"
    return f"a seeded sample of {record.image_count:,} of the {record.dataset_size:,}"
