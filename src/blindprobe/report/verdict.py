"""The verdict's text, for the terminal, a notebook and the report."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from blindprobe.formatting import (
    format_cost,
    format_count,
    format_currency,
    format_number,
    format_percent,
    join_truncated,
    to_printable,
)
from blindprobe.report import metric_formatting
from blindprobe.report.warnings import collect_run_warnings
from blindprobe.results.convergence import find_curve_quantile
from blindprobe.results.gates import Gate
from blindprobe.results.label_checks import find_swapped_classes, is_near_chance
from blindprobe.results.metrics import Metrics
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Status

_MAX_LISTED_CLASSES = 30


class VerdictKind(StrEnum):
    """The first word of a verdict."""

    BROKEN = "Broken"
    HELD = "Held"
    REFUSED = "Refused"  # no adversarial example was found, but a perturbation can cause a refusal
    MEASURED = "Measured"  # under `--eps min`, where the result is the perturbation size, not the success rate
    UNDECIDED = "Undecided"
    NONE = "No verdict"


@dataclass(frozen=True)
class Verdict:
    headline: str
    findings: Sequence[str]
    warnings: Sequence[str]
    gates: Sequence[Gate] = ()

    @classmethod
    def from_run(cls, record: RunRecord, metrics: Metrics, sent_count: int, gates: Sequence[Gate]) -> Verdict:
        findings = [
            *_describe_attack_results(record, metrics),
            *_describe_successes_by_attack(metrics),
            *describe_clean_accuracy(metrics),
        ]
        findings.append(describe_query_usage(sent_count, record.price, record.currency))
        if record.token_counts:
            findings.append("Tokens used: {input:,} in, {output:,} out.".format_map(record.token_counts))
        headline = (
            f"{classify_verdict(metrics)}: {_format_main_clause(record, metrics)}"
            f"{_format_white_box_clause(metrics)}{_format_inconclusive_clause(metrics)}."
        )
        return cls(headline, findings, collect_run_warnings(record, metrics), gates)

    def to_lines(self) -> list[str]:
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return [to_printable(str(line)) for line in (self.headline, *self.findings, *warnings, *self.gates)]

    def __str__(self) -> str:
        return "\n".join(self.to_lines())

    def _repr_html_(self) -> str:
        headline, *other_lines = map(html.escape, self.to_lines())
        return f"<p><strong>{headline}</strong></p><ul>{''.join(f'<li>{line}</li>' for line in other_lines)}</ul>"


def classify_verdict(metrics: Metrics) -> VerdictKind:
    if not metrics.attacked_count:
        return VerdictKind.NONE
    if metrics.broken_count:
        return VerdictKind.MEASURED if metrics.is_minimizing else VerdictKind.BROKEN
    has_only_failed_attacks = (
        metrics.held_count + metrics.abstained_count == metrics.eligible_count and not metrics.not_reached_count
    )
    if not has_only_failed_attacks or find_swapped_classes(metrics) or is_near_chance(metrics):
        return VerdictKind.UNDECIDED
    return VerdictKind.REFUSED if metrics.abstained_count else VerdictKind.HELD


def format_decided_images(metrics: Metrics) -> str:
    """Return the decided image count as text, for a headline. `describe_inconclusive_images` reports the rest."""
    return format_count(metrics.decided_count, "decided image" if metrics.inconclusive_count else "image")


def describe_inconclusive_images(metrics: Metrics) -> str:
    """Return a clause with the number of undecided and unreached images, or "" if none or all are decided."""
    if not metrics.inconclusive_count or not metrics.decided_count:
        return ""
    text = f"{format_count(metrics.inconclusive_count, 'more image is', 'more images are')} undecided"
    counts = {"never attacked": metrics.never_attacked_count, "pending": metrics.pending_count}
    details = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f"{text} ({details})" if details else text


def is_positive_control_decisive(metrics: Metrics) -> bool:
    """Return whether the positive control failed and no image is decided, in which case it is the headline."""
    return not metrics.decided_count and ReasonCode.POSITIVE_CONTROL_FAILED in metrics.reason_counts


def has_median_queries(metrics: Metrics) -> bool:
    """Return whether to show the median queries. Without a success, only a verdict of Held supports that metric."""
    return not metrics.is_minimizing and classify_verdict(metrics) in (VerdictKind.BROKEN, VerdictKind.HELD)


def _format_inconclusive_clause(metrics: Metrics) -> str:
    text = describe_inconclusive_images(metrics)
    return f"; {text}" if text else ""


def _format_main_clause(record: RunRecord, metrics: Metrics) -> str:
    """Return the part of the headline that follows the verdict's first word."""
    image_count_text = format_decided_images(metrics)
    ball, eps = record.threat.ball, record.threat.effective_eps
    eps_clause = "" if ball.is_minimizing else f" at {ball.norm} epsilon {ball.metric.format_distance(eps)}"
    conditions_clause = f"{eps_clause}, within {format_count(record.threat.budget, 'query', 'queries')} each"
    if record.white_box_attacks:
        conditions_clause += ", with white-box access"
    match classify_verdict(metrics):
        case VerdictKind.BROKEN:
            return f"the attack succeeded on {metrics.broken_count:,} of {image_count_text}{conditions_clause}"
        case VerdictKind.HELD:
            return f"the attack succeeded on 0 of {image_count_text}{conditions_clause}"
        case VerdictKind.REFUSED:
            return (
                f"the attack succeeded on 0 of {image_count_text}, but forced a refusal on "
                f"{metrics.abstained_count:,}{conditions_clause}"
            )
        case VerdictKind.MEASURED:
            return (
                f"an adversarial example was found for {metrics.broken_count:,} of "
                f"{image_count_text}{conditions_clause}"
            )
        case VerdictKind.UNDECIDED if is_positive_control_decisive(metrics):
            return (
                "no response of the model, to any image, met the goal, so the test could not have succeeded; add one "
                "image of another class (to the images, or with --starts DIRECTORY), or check how responses are parsed"
            )
        case VerdictKind.UNDECIDED if not metrics.decided_count:
            pending_clause = (
                f"; {format_count(metrics.pending_count, 'image is', 'images are')} pending"
                if metrics.pending_count
                else ""
            )
            images_text = format_count(metrics.inconclusive_count, "image")
            return f"no attack was conclusive on any of {images_text}{pending_clause}"
        case VerdictKind.UNDECIDED:
            return (
                f"no adversarial example was verified, and the attack failed on {metrics.held_count:,} of "
                f"{image_count_text}"
            )
    if metrics.eligible_count or metrics.not_reached_count or not metrics.image_count:
        return "no attack was completed"
    return (
        "every clean image was misclassified"
        if metrics.applicable_count == metrics.image_count
        else "no image could be attacked"
    )


def _describe_attack_results(record: RunRecord, metrics: Metrics) -> Iterator[str]:
    if classify_verdict(metrics) is VerdictKind.MEASURED:
        yield from _describe_distances(record, metrics)
    elif metrics.attacked_count:
        yield from _describe_rates(metrics)
        if metrics.broken_count:
            yield _describe_queries(record, metrics)
    if metrics.abstained_count:
        yield f"Forced to refuse, but not to misclassify: {format_count(metrics.abstained_count, 'image')}."


def _describe_distances(record: RunRecord, metrics: Metrics) -> Iterator[str]:
    ball = record.threat.ball
    format_distance = ball.metric.format_distance
    min_distance_text, median_distance = (
        format_distance(metrics.smallest_distance),
        metric_formatting.format_median_distance(metrics, format_distance),
    )
    population_text = metric_formatting.describe_median_population(metrics)
    yield (
        f"Smallest {ball.norm} perturbation found: {min_distance_text} on the least robust image; "
        f"median {median_distance} over {population_text}."
    )
    rates = {
        format_distance(distance): format_percent(rate)
        for distance, rate in _find_curve_quartiles(metrics.eps_curve_lower_bound)
    }
    points = ", ".join(f"{rate} within {distance}" for distance, rate in rates.items())
    yield f"Attack success rate by epsilon: {'at least ' if metrics.inconclusive_count else ''}{points}."


def _describe_rates(metrics: Metrics) -> Iterator[str]:
    yield f"Attack success rate: {metric_formatting.format_success_rate(metrics)}."
    image_count = metrics.applicable_count + metrics.not_reached_count
    yield (
        f"Robust accuracy: {metric_formatting.format_robust_accuracy(metrics)}; "
        f"{metrics.robust_count:,} of {image_count:,} robust within the budget."
    )
    yield from describe_changed_predictions(metrics)
    yield from describe_white_box_results(metrics)


def _describe_queries(record: RunRecord, metrics: Metrics) -> str:
    median_queries, cost = (
        metric_formatting.format_median_queries(metrics),
        metric_formatting.format_median_cost(metrics),
    )
    sentences = [
        f"Queries until success: median {median_queries} over {metric_formatting.describe_median_population(metrics)}."
    ]
    if cost is not None:
        sentences.append(f"The median attack costs {cost} {format_currency(record.currency)}.")
    subset = metrics.decided_subset
    success_median, success_mean = format_number(subset.median_queries.value), format_number(subset.mean_queries.value)
    sentences.append(f"On successes only: median {success_median}, mean {success_mean}.")
    return " ".join(sentences)


def describe_changed_predictions(metrics: Metrics) -> Iterator[str]:
    """Yield a sentence if a failed attack changed a prediction."""
    if metrics.held_with_changed_prediction_count:
        attack_count_text = (
            f"{metrics.held_with_changed_prediction_count:,} of the {format_count(metrics.held_count, 'failed attack')}"
        )
        yield f"In {attack_count_text}, the prediction changed without meeting the goal."


def _format_white_box_clause(metrics: Metrics) -> str:
    """Return the headline's clause about white-box successes, or an empty string if there are none."""
    if not metrics.white_box_successes:
        return ""
    suffix = " more" if metrics.broken_count else ""
    return f"; a white-box attack succeeded on {len(metrics.white_box_successes):,}{suffix}"


def describe_white_box_results(metrics: Metrics) -> Iterator[str]:
    """Yield sentences about the white-box successes, and about the images that lack a white-box result."""
    white_box_result_count = metrics.held_count - metrics.white_box_missing_count
    if white_box_result_count:
        success_count, black_box_accuracy = (
            len(metrics.white_box_successes),
            metric_formatting.format_black_box_robust_accuracy(metrics).value,
        )
        yield (
            f"White-box attack: succeeded on {format_count(success_count, 'image')} beyond the "
            f"{metrics.broken_count:,} of the black-box attack. Black-box robust accuracy is {black_box_accuracy}."
        )
    if metrics.white_box_missing_count and metrics.white_box.skip_reason:
        scope = f" on {format_count(metrics.white_box_missing_count, 'robust image')}" if white_box_result_count else ""
        yield (
            f"No white-box attack was run{scope}: {metrics.white_box.skip_reason}. "
            "An attacker with the model's weights may succeed on more images."
        )
    if metrics.unmeasured_count > metrics.white_box_pending_count:
        image_count_text = format_count(metrics.unmeasured_count, "image")
        if metrics.white_box.is_legacy:
            yield (
                f"Repeat the command to validate the white-box results of "
                f"{image_count_text}, which an older version stored."
            )
        else:
            yield (
                f"The white-box attack has no valid result for {image_count_text}, so robust accuracy is undecided; "
                "--ceiling off evaluates black-box attacks only."
            )


def _find_curve_quartiles(curve: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the points at which the cumulative `curve` reaches 25%, 50%, 75% and 100% of its final rate."""
    return [find_curve_quantile(curve, fraction) for fraction in (0.25, 0.5, 0.75, 1)]


def _describe_successes_by_attack(metrics: Metrics) -> Iterator[str]:
    if metrics.attack_count > 1 and metrics.attacked_count:
        counts = [
            f"{name} {_format_success_count(attack_metrics)}" for name, attack_metrics in metrics.by_attack.items()
        ]
        yield f"Successes by attack: {', '.join(counts)}."


def _format_success_count(metrics: Metrics) -> str:
    undecided_note = f" ({metrics.inconclusive_count:,} undecided)" if metrics.inconclusive_count else ""
    return f"{metrics.broken_count:,}/{metrics.decided_count:,}{undecided_note}"


def describe_clean_accuracy(metrics: Metrics) -> Iterator[str]:
    """Yield sentences about clean accuracy, overall and by class, and about the images that were not attacked."""
    not_applicable_count = metrics.counts[Status.NOT_APPLICABLE]
    if not_applicable_count:
        yield (
            f"The goal does not apply to {format_count(not_applicable_count, 'image')}, "
            "whose correct prediction already meets it."
        )
    if not metrics.labeled_rows:
        if metrics.attacked_count:
            yield "No true labels were given, so the model's clean predictions were used as labels."
        return
    misclassified_count = metrics.counts[Status.ALREADY_WRONG]
    skipped_note = (
        f" Misclassified, and so not attacked: {format_count(misclassified_count, 'image')}."
        if misclassified_count
        else ""
    )
    yield (
        f"Clean accuracy: {format_percent(metrics.correct_count / len(metrics.labeled_rows))} of "
        f"{len(metrics.labeled_rows):,}.{skipped_note}"
    )
    counts = {
        name: (class_metrics.correct_count, len(class_metrics.labeled_rows))
        for name, class_metrics in metrics.by_class.items()
        if class_metrics.labeled_rows
    }
    if len(counts) <= _MAX_LISTED_CLASSES:
        yield f"Clean accuracy by class: {_format_class_accuracies(counts, list(counts))}."
        return
    classes_with_errors = [
        name for name, (correct_count, labeled_count) in counts.items() if correct_count < labeled_count
    ]
    classes_with_errors.sort(key=lambda name: counts[name][0] / counts[name][1])
    details = f"; lowest first, {_format_class_accuracies(counts, classes_with_errors)}" if classes_with_errors else ""
    yield (
        f"Clean accuracy by class: 100% in {len(counts) - len(classes_with_errors):,} of "
        f"{len(counts):,} classes{details}."
    )


def _format_class_accuracies(counts: dict[str, tuple[int, int]], names: list[str]) -> str:
    """Format the accuracy of each class in `names`. `counts` maps a name to its correct and labeled image counts."""
    return join_truncated([f"{name} ({counts[name][0]}/{counts[name][1]})" for name in names], _MAX_LISTED_CLASSES)


def describe_query_usage(sent_count: int, price: float | None, currency: str | None) -> str:
    """Return a sentence with the total query count and, given `price` per 1,000 queries, its cost."""
    cost = "" if price is None else f", which cost {format_cost(sent_count * price / 1000, currency)}"
    return f"Total queries: {format_number(sent_count)}{cost}."
