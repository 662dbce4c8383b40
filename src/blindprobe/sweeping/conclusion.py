"""The text of a sweep's conclusion: the recommended defense, with its benefit and its cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from blindprobe.formatting import format_cost, format_count, format_number, format_percent
from blindprobe.report.verdict import VerdictKind, classify_verdict
from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.effect import Benefit, DefenseEffect
from blindprobe.sweeping.recommendation import DefenseOption, choose_recommendation, list_defense_options
from blindprobe.sweeping.table import format_change_in_points, list_outcome_notes


class Heading(StrEnum):
    """The heading of a finding."""

    BASELINE = "Baseline"
    BENEFIT = "Benefit"
    COST = "Trade-off"
    OTHER_EPS = "Other epsilons"
    NOT_RECOMMENDED = "Not recommended"
    QUERY_LIMIT = "Query limit"
    RESIDUAL_RISK = "Residual risk"
    NEXT = "Next"


_MORE_IMAGES_FINDING = (Heading.NEXT, "A higher --limit narrows the intervals, and resumes from this directory.")
_UNDECIDED_ROWS_FINDING = (
    Heading.NEXT,
    "Resolve the undecided rows that the warnings name, and run the same command again.",
)


@dataclass(frozen=True)
class Conclusion:
    headline: str
    findings: Sequence[tuple[Heading, str]]
    best: ConfigurationResult | None = None  # the recommended defense's result at the eps that the headline quotes
    recommended_configurations: Sequence[ConfigurationResult] = ()  # the recommended defense's result at each eps


def build_conclusion(results: Sequence[ConfigurationResult]) -> Conclusion:
    """Return the conclusion of a sweep that was not stopped early."""
    if not any(result.metrics.attacked_count for result in results):
        return Conclusion("No image could be attacked", [])
    undefended_results = [result for result in results if result.configuration.defense is None]
    if not any(result.metrics.broken_count for result in undefended_results):
        return _build_no_success_conclusion(undefended_results)
    options = list_defense_options(results)
    if not options:
        return _build_eps_conclusion(results)
    if recommendation := choose_recommendation(options):
        return _describe_recommendation(recommendation)

    baseline = max(undefended_results, key=lambda result: result.configuration.ball.eps)
    findings = [
        (Heading.BASELINE, _describe_baseline(baseline)),
        *_describe_rejection(options),
        *_describe_query_limit(baseline),
        _describe_residual_risk(baseline),
    ]
    if best_case_recommendation := choose_recommendation(list_defense_options(results, is_best_case=True)):
        undecided_images = {image for effect in best_case_recommendation.effects for image in effect.undecided_images}
        headline = f"No recommendation: it depends on {format_count(len(undecided_images), 'undecided image')}"
        return Conclusion(headline, [*findings, _UNDECIDED_ROWS_FINDING])
    return Conclusion("No tested defence gives a significant improvement", [*findings, _MORE_IMAGES_FINDING])


def _describe_recommendation(option: DefenseOption) -> Conclusion:
    effect = option.main_effect
    recommended_result, reference = effect.result, effect.reference
    other_effects = [other_effect for other_effect in option.effects if other_effect is not effect]
    headline = f"{recommended_result.defense_title}: {_describe_benefit(effect, should_quote_eps=bool(other_effects))}"
    if clean_loss_clause := _describe_clean_loss(recommended_result):
        headline += f", but {clean_loss_clause}"

    findings = [
        (Heading.BENEFIT, _describe_robustness_change(recommended_result, reference)),
        (Heading.COST, _describe_defense_cost(recommended_result, reference)),
    ]
    if other_effects:
        comparisons = [
            f"at {other_effect.result.configuration.formatted_eps}, {other_effect.correct_count:,} against "
            f"{other_effect.reference.metrics.held_count:,}"
            for other_effect in other_effects
        ]
        findings.append((Heading.OTHER_EPS, f"Robust images with and without it: {'; '.join(comparisons)}."))
    findings += [*_describe_query_limit(recommended_result), _describe_residual_risk(reference)]
    return Conclusion(headline, findings, recommended_result, [other_effect.result for other_effect in option.effects])


def _describe_benefit(effect: DefenseEffect, *, should_quote_eps: bool) -> str:
    attacks_phrase = (
        f"attacks at epsilon {effect.result.configuration.formatted_eps}" if should_quote_eps else "attacks"
    )
    if effect.benefit is Benefit.HIGHER_ATTACK_COST:
        return f"{attacks_phrase} take {format_number(round(effect.cost_ratio, 1))} times the queries on average"
    image_count_text, reference_count = format_count(len(effect.images), "image"), effect.reference.metrics.held_count
    condition = attacks_phrase if should_quote_eps else "attack"
    return f"{effect.correct_count:,} of {image_count_text} stay right under {condition}, up from {reference_count:,}"


def _describe_clean_loss(result: ConfigurationResult) -> str:
    """Return a clause about the clean predictions that the defense degrades, or an empty string if there are none."""
    clauses = []
    accuracy_change, agreement_counts = result.clean_accuracy_change, result.unlabeled_clean_counts
    if accuracy_change is not None and accuracy_change.after < accuracy_change.before:
        clauses.append(
            f"clean accuracy falls from {format_percent(accuracy_change.before)} to "
            f"{format_percent(accuracy_change.after)}"
        )
    if agreement_counts.lost_count:
        clauses.append(
            f"it changes {agreement_counts.lost_count:,} of "
            f"{format_count(agreement_counts.both_count + agreement_counts.lost_count, 'clean prediction')}"
        )
    return " and ".join(clauses)


def _describe_rejection(options: Sequence[DefenseOption]) -> Iterator[tuple[Heading, str]]:
    """Yield a finding about the defense with the fewest successful attacks among those that lose clean accuracy."""
    effects = [option.main_effect for option in options]
    misleading_effects = [
        effect
        for effect in effects
        if effect.result.lost_clean_count > 0
        and effect.result.metrics.broken_count < effect.reference.metrics.broken_count
    ]
    if misleading_effects:
        result = min(misleading_effects, key=lambda effect: effect.result.metrics.broken_count).result
        yield (
            Heading.NOT_RECOMMENDED,
            f"{result.defense_title}: fewer attacks succeed, but {_describe_clean_loss(result)}.",
        )


def _describe_baseline(result: ConfigurationResult) -> str:
    metrics = result.metrics
    image_count_text = format_count(metrics.eligible_count, "image")
    return (
        f"Attacks at epsilon {result.configuration.formatted_eps} succeeded on {metrics.broken_count:,} of "
        f"{image_count_text}{_format_outcome_notes(result)}."
    )


def _describe_robustness_change(recommended_result: ConfigurationResult, reference: ConfigurationResult) -> str:
    reference_metrics, defended_metrics = reference.metrics, recommended_result.metrics
    sentences = [
        f"Attacks succeeded on {defended_metrics.broken_count:,} of "
        f"{format_count(defended_metrics.eligible_count, 'image')}"
        f"{_format_outcome_notes(recommended_result)}, against {reference_metrics.broken_count:,} of "
        f"{reference_metrics.eligible_count:,} without it."
    ]
    if (
        recommended_result.robust_accuracy_change is not None
        and recommended_result.robust_accuracy_change.direction > 0
    ):
        sentences.append(
            f"Robust accuracy changes by {format_change_in_points(recommended_result.robust_accuracy_change)}."
        )
    if reference.direct_metrics.broken_count and recommended_result.direct_metrics.broken_count:
        sentences.append(
            f"The median success takes {_format_median_queries(recommended_result)}, against "
            f"{_format_median_queries(reference)}."
        )
    return " ".join(sentences)


def _format_outcome_notes(result: ConfigurationResult) -> str:
    notes = list_outcome_notes(result)
    return f" ({'; '.join(notes)})" if notes else ""


def _format_median_queries(result: ConfigurationResult) -> str:
    metrics = result.direct_metrics.decided_subset
    query_count_text = format_count(metrics.median_queries.value or 0, "query", "queries")
    return (
        query_count_text
        if metrics.cost_of_break is None
        else f"{query_count_text} ({format_cost(metrics.cost_of_break, result.run.record.currency)})"
    )


def _describe_defense_cost(recommended_result: ConfigurationResult, reference: ConfigurationResult) -> str:
    """Return a sentence about the effect of the defense on legitimate users."""
    reference_metrics, defended_metrics = reference.metrics, recommended_result.metrics
    if (
        recommended_result.configuration.defense is None
        or not recommended_result.configuration.defense.is_input_transform
    ):
        is_access_restricted = recommended_result.run.record.threat.access != reference.run.record.threat.access
        if is_access_restricted and not recommended_result.lost_clean_count:
            return (
                f"Clean accuracy is unchanged, but legitimate clients too see only "
                f"{recommended_result.run.record.threat.access}."
            )
    if not defended_metrics.labeled_rows:
        counts = recommended_result.unlabeled_clean_counts
        image_count_text = format_count(counts.both_count + counts.lost_count, "unlabelled image")
        return f"Without an attack, {counts.both_count:,} of {image_count_text} keep the undefended model's prediction."
    if defended_metrics.correct_count == reference_metrics.correct_count:
        return (
            f"Clean accuracy is unchanged, at {defended_metrics.correct_count:,} of "
            f"{len(defended_metrics.labeled_rows):,} images."
        )
    return (
        f"Clean accuracy is {defended_metrics.correct_count:,} of {len(defended_metrics.labeled_rows):,} images, "
        f"against {reference_metrics.correct_count:,} without it."
    )


def _describe_query_limit(result: ConfigurationResult) -> Iterator[tuple[Heading, str]]:
    """Yield the highest query limit that stops at least half of the direct successes, or else the lowest limit."""
    success_count = result.direct_metrics.broken_count
    stopped_counts = {limit: success_count - result.count_successes_within(limit) for limit in result.query_limits}
    effective_limits = [limit for limit, count in stopped_counts.items() if count]
    if effective_limits:
        limit = max(
            (limit for limit in effective_limits if 2 * stopped_counts[limit] >= success_count),
            default=effective_limits[0],
        )
        yield (
            Heading.QUERY_LIMIT,
            f"A limit of {format_number(limit)} queries per image would stop {stopped_counts[limit]:,} of those "
            f"{format_count(success_count, 'success', 'successes')}, unless the attacker has several accounts.",
        )
    elif success_count:
        yield Heading.QUERY_LIMIT, f"It would not help: each success took at most {result.query_limits[0]:,} queries."


def _describe_residual_risk(undefended_result: ConfigurationResult) -> tuple[Heading, str]:
    metrics = undefended_result.metrics
    example_count = metrics.broken_count + len(metrics.white_box_successes)
    white_box_note = (
        f", {len(metrics.white_box_successes):,} of them from the white-box attack"
        if metrics.white_box_successes
        else ""
    )
    return (
        Heading.RESIDUAL_RISK,
        f"The model itself has adversarial examples for {example_count:,} of "
        f"{format_count(metrics.eligible_count, 'image')}{white_box_note}. "
        "Only adversarial training changes that; see docs/hardening.md.",
    )


def _build_no_success_conclusion(undefended_results: Sequence[ConfigurationResult]) -> Conclusion:
    is_all_held = all(classify_verdict(result.run.metrics) is VerdictKind.HELD for result in undefended_results)
    headline = (
        "No attack succeeded, even without a defence"
        if is_all_held
        else "No attack succeeded, but not every image was shown to be robust"
    )
    max_eps_result = max(undefended_results, key=lambda result: result.configuration.ball.eps)
    findings = [(Heading.BASELINE, _describe_baseline(max_eps_result))]
    if max_eps_result.metrics.white_box_successes:
        findings.append(_describe_residual_risk(max_eps_result))
    advice = "To compare defences, pass a larger --eps, or a higher --budget, which resumes from this directory."
    return Conclusion(headline, [*findings, (Heading.NEXT, advice)])


def _build_eps_conclusion(results: Sequence[ConfigurationResult]) -> Conclusion:
    """Return the conclusion of a sweep that varies only eps and has at least one success."""
    sorted_results = sorted(results, key=lambda result: result.configuration.ball.eps)
    min_eps_success_result, max_eps_result = (
        next(result for result in sorted_results if result.metrics.broken_count),
        sorted_results[-1],
    )
    image_count_text = format_count(min_eps_success_result.metrics.eligible_count, "image")
    headline = (
        f"Attacks at epsilon {min_eps_success_result.configuration.formatted_eps} succeed on "
        f"{min_eps_success_result.metrics.broken_count:,} of {image_count_text}"
    )
    if max_eps_result is not min_eps_success_result:
        headline += f", and at {max_eps_result.configuration.formatted_eps} on {max_eps_result.metrics.broken_count:,}"
    advice = "The same command without --vary, or with --vary defence=..., evaluates defences."
    return Conclusion(headline, [*_describe_query_limit(max_eps_result), (Heading.NEXT, advice)])
