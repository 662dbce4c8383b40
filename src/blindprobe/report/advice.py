"""The next steps that a run's results suggest, most of them with a command."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from blindprobe.formatting import format_cost, format_count, format_number, format_percent, to_printable
from blindprobe.report import metric_formatting
from blindprobe.report.command_builder import NO_GATE_OVERRIDES, CommandBuilder
from blindprobe.report.remedies import REMEDIES
from blindprobe.report.verdict import VerdictKind, classify_verdict
from blindprobe.results.convergence import find_curve_quantile
from blindprobe.results.gates import FAIL_ABOVE
from blindprobe.results.label_checks import find_swapped_classes, is_near_chance
from blindprobe.results.metrics import Metrics
from blindprobe.results.ranking import find_vulnerable_class
from blindprobe.serialization import pin_key
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Status

_MAX_STEP_COUNT = 3
# With 0 successes on this many images, the 95% interval of the attack success rate ends below 4%.
_RECOMMENDED_IMAGE_COUNT = 100
_BUDGET_MULTIPLIER = 4
# Candidate per-caller limits on the number of near-duplicate queries, in descending order.
_QUERY_LIMITS = (10_000, 1000, 100, 10)
_DEFAULT_ATTACK = "auto"
_DEFAULT_ATTACK_OVERRIDES = {"--attack": _DEFAULT_ATTACK}


@dataclass(frozen=True)
class NextStep:
    action: str = field(metadata=pin_key("what"))
    explanation: str = field(metadata=pin_key("why"))
    command: str = ""

    def __str__(self) -> str:
        lines = [f"{self.action} {self.explanation}"]
        if self.command:
            lines.append(f"  {self.command}")
        return "\n".join(map(to_printable, lines))


@dataclass(frozen=True)
class Advisor:
    record: RunRecord
    metrics: Metrics
    command_builder: CommandBuilder

    def list_steps(self) -> list[NextStep]:
        """Return the next steps by priority: fixes for an invalid or incomplete run first, then follow-up actions."""
        if self.record.sweep_directory:
            explanation = (
                f"This run is one configuration of a sweep. The report in {self.record.sweep_directory} compares it "
                "with the others."
            )
            return [NextStep("Read the sweep's report.", explanation)]
        steps = list(self._suggest_fixes())
        if not self.metrics.missing_row_count:
            steps += self._suggest_follow_ups()
        elif self.metrics.broken_count:  # In a partial run, only the verified successes are valid grounds for advice.
            steps.append(self._suggest_adversarial_training())
        return steps[:_MAX_STEP_COUNT]

    def _suggest_fixes(self) -> Iterator[NextStep]:
        """Yield the steps that an invalid or incomplete run needs."""
        metrics = self.metrics
        if ReasonCode.POSITIVE_CONTROL_FAILED in metrics.reason_counts:
            yield self._build_remedy_step(ReasonCode.POSITIVE_CONTROL_FAILED)
        is_all_misclassified = metrics.applicable_count and not metrics.eligible_count
        if find_swapped_classes(metrics) or is_near_chance(metrics) or is_all_misclassified:
            image_count_text = (
                f"{metrics.counts[Status.ALREADY_WRONG]:,} of {format_count(metrics.image_count, 'image')}"
            )
            explanation = (
                f"Without an attack, the model misclassified or refused "
                f"{image_count_text}. Check the class names and the "
                "preprocessing."
            )
            yield NextStep("Check the set-up first.", explanation)
        elif metrics.image_count and not metrics.applicable_count and not metrics.not_reached_count:
            explanation = "The correct prediction for every image already meets the goal, so none was attacked."
            yield NextStep("Choose other images.", explanation)
        if self.record.stopped or not metrics.is_complete:
            yield self._build_resume_step()
        if not metrics.broken_count:
            for reason_code in self._rank_reason_codes(Status.GAVE_UP):
                if reason_code != ReasonCode.POSITIVE_CONTROL_FAILED:
                    yield self._build_gave_up_step(reason_code)

    def _rank_reason_codes(self, status: Status) -> list[str]:
        """Return the reason codes of the images that have `status`, most frequent first."""
        statuses = self.metrics.statuses
        counts = Counter(
            reason_code for image, reason_code in self.metrics.reason_codes.items() if statuses[image] is status
        )
        return [reason_code for reason_code, _ in counts.most_common()]

    def _build_remedy_step(self, reason_code: str, command: str = "") -> NextStep:
        remedy, image_count_text = REMEDIES[reason_code], format_count(self.metrics.reason_counts[reason_code], "image")
        return NextStep(remedy.action, remedy.explanation.format(images=image_count_text), command)

    def _build_resume_step(self) -> NextStep:
        metrics = self.metrics
        remaining_row_count = metrics.missing_row_count + sum(not row.status.is_final for row in metrics.rows)
        command = self.command_builder.build_resume_command(remaining_row_count, metrics.budget)
        if self.record.has_reached_cap:
            usage_text = self._format_queries_and_cost(
                self.command_builder.compute_max_queries(remaining_row_count, metrics.budget)
            )
            return NextStep(
                "Raise the cap.",
                f"{format_count(remaining_row_count, 'remaining attempt')} may take up to {usage_text}.",
                command,
            )
        if metrics.counts[Status.BLOCKED]:
            explanation = (
                f"The service blocked the queries for {format_count(metrics.counts[Status.BLOCKED], 'image')}, "
                "which is no evidence of robustness. Ask its operator to allow the audit, and then resume."
            )
            return NextStep("Unblock the audit.", explanation, command)
        for reason_code in self._rank_reason_codes(Status.ERROR):
            if reason_code in REMEDIES:
                return self._build_remedy_step(reason_code, command)
        if metrics.counts[Status.ERROR]:
            explanation = (
                f"{format_count(metrics.counts[Status.ERROR], 'image')} ended in an error. Fix its cause, and "
                "then resume."
            )
            return NextStep("Finish the audit.", explanation, command)
        if metrics.pending_count:
            explanation = (
                f"Work is pending on {format_count(metrics.pending_count, 'image')}. The same command resumes it."
            )
            return NextStep("Finish the audit.", explanation, command)
        return NextStep("Finish the audit.", "This command resumes it.", command)

    def _build_gave_up_step(self, reason_code: str) -> NextStep:
        if reason_code in REMEDIES:
            return self._build_remedy_step(reason_code)
        image_count_text = format_count(self.metrics.reason_counts[reason_code], "image")
        if _DEFAULT_ATTACK in self.record.attacks:
            return NextStep(
                "Check why the attack stopped.",
                f"It was inconclusive on {image_count_text}. The warning gives the cause.",
            )
        explanation = (
            f"This attack stopped early on {image_count_text}. The default attack falls back to other methods."
        )
        return NextStep(
            "Try another attack.",
            explanation,
            self.command_builder.build_new_run_command("auto", _DEFAULT_ATTACK_OVERRIDES),
        )

    def _suggest_follow_ups(self) -> Iterator[NextStep]:
        """Yield the follow-up steps for a run in which every attack has a result row for every image."""
        metrics = self.metrics
        if metrics.broken_count and metrics.is_minimizing:
            yield self._suggest_fixed_eps()
            yield self._suggest_adversarial_training()
        elif metrics.broken_count and self.record.white_box_attacks:
            explanation = (
                f"The attack used the weights for {format_count(metrics.broken_count, 'success', 'successes')}. "
                "A black-box attack may achieve fewer."
            )
            yield NextStep(
                "Run a black-box audit too.",
                explanation,
                self.command_builder.build_new_run_command("outside", _DEFAULT_ATTACK_OVERRIDES),
            )
            yield self._suggest_adversarial_training()
        elif metrics.broken_count:
            yield self._suggest_sweep()
            yield from self._suggest_query_limit()
            yield self._suggest_adversarial_training()
        else:
            yield from self._suggest_steps_without_success()

    def _suggest_steps_without_success(self) -> Iterator[NextStep]:
        metrics = self.metrics
        if metrics.counts[Status.UNSTABLE]:
            image_count_text = format_count(metrics.counts[Status.UNSTABLE], "image")
            yield NextStep(
                "Treat the model as vulnerable.",
                f"The attack succeeded intermittently on {image_count_text}, and an attacker can retry.",
            )
        if metrics.abstained_count:
            explanation = (
                f"An attacker can force the model to refuse {metrics.abstained_count:,} of "
                f"{format_count(metrics.eligible_count, 'image')}. If your product accepts a refused image, that is a "
                "successful attack."
            )
            yield NextStep("Check how refusals are handled.", explanation)
        if metrics.held_with_changed_prediction_count and self.record.threat.goal.goal_class.is_top_label_goal:
            explanation = (
                "The goal was not met, but the prediction changed on "
                f"{format_count(metrics.held_with_changed_prediction_count, 'image')}."
            )
            overrides = {"--goal": "untargeted", "--target": None, "--starts": None}
            yield NextStep(
                "Run an untargeted attack.",
                explanation,
                self.command_builder.build_new_run_command("untargeted", overrides),
            )
        if metrics.white_box_successes:
            image_count_text = f"{len(metrics.white_box_successes):,} of {format_count(metrics.held_count, 'image')}"
            yield self._suggest_larger_budget(
                "Do not rely on secret weights.",
                f"The white-box attack succeeded on {image_count_text}, so more queries may too.",
            )
            yield self._suggest_adversarial_training()
        elif classify_verdict(metrics) is VerdictKind.HELD:
            yield from self._suggest_steps_for_held_verdict()

    def _suggest_steps_for_held_verdict(self) -> Iterator[NextStep]:
        metrics, record = self.metrics, self.record
        if metrics.eligible_count < _RECOMMENDED_IMAGE_COUNT:
            yield self._suggest_more_images()
        if metrics.white_box_missing_count or metrics.is_minimizing:
            query_count_text = format_count(metrics.budget, "query", "queries")
            yield self._suggest_larger_budget(
                "Raise the query budget.", f"No attack succeeded in {query_count_text}, but more may suffice."
            )
        else:
            explanation = "The white-box attack failed too at this epsilon. Find the epsilon at which attacks succeed."
            yield NextStep(
                "Measure the minimal perturbation.",
                explanation,
                self.command_builder.build_new_run_command("min", {"--eps": "min", **NO_GATE_OVERRIDES}),
            )
        if record.fail_above is None and record.min_robust_accuracy is None and not metrics.is_minimizing:
            explanation = "With this gate, the audit of a later version fails if any attack succeeds."
            yield NextStep(
                "Add a gate to CI.", explanation, self.command_builder.build_new_run_command("next", {FAIL_ABOVE: 0})
            )

    def _suggest_more_images(self) -> NextStep:
        record, metrics = self.record, self.metrics
        explanation = (
            f"With only {metrics.eligible_count:,}, the attack success rate could still be up to "
            f"{format_percent(metrics.success_rate.high)}."
        )
        image_limit = min(
            record.dataset_size or 0, math.ceil(_RECOMMENDED_IMAGE_COUNT * metrics.image_count / metrics.eligible_count)
        )
        if image_limit <= record.image_count:
            return NextStep("Test more images.", explanation)
        row_count = (image_limit - record.image_count) * metrics.attack_count
        return NextStep(
            "Test more images.",
            explanation,
            self.command_builder.build_resume_command(row_count, metrics.budget, {"--limit": image_limit}),
        )

    def _suggest_larger_budget(self, action: str, explanation: str) -> NextStep:
        budget, row_count = (
            _BUDGET_MULTIPLIER * self.metrics.budget,
            self.metrics.held_count * self.metrics.attack_count,
        )
        if self.record.price:
            usage_text = self._format_queries_and_cost(self.command_builder.compute_max_queries(row_count, budget))
            explanation += f" Resuming may take up to {usage_text}."
        return NextStep(
            action, explanation, self.command_builder.build_resume_command(row_count, budget, {"--budget": budget})
        )

    def _suggest_sweep(self) -> NextStep:
        defenses_text = "hiding scores, noise or JPEG" if self.record.threat.access.has_scores else "noise or JPEG"
        query_count_text = metric_formatting.format_median_queries(self.metrics).value
        explanation = (
            f"The median query count is {query_count_text}. A sweep shows how far {defenses_text} would raise it."
        )
        if self.record.max_queries is not None or self.record.max_cost is not None:
            explanation += " Its cap covers several audits, so it may need a higher one."
        return NextStep(
            "Evaluate defences.",
            explanation,
            self.command_builder.build_new_run_command("sweep", NO_GATE_OVERRIDES, "sweep"),
        )

    def _suggest_query_limit(self) -> Iterator[NextStep]:
        """Suggest the highest query limit that stops half of the attacks, or state that no limit does.

        Yields nothing if the undecided and unreached images could change which of the two applies.
        """
        metrics = self.metrics
        attack_count = metrics.decided_count + metrics.inconclusive_count
        query_limits = [metrics.budget, *(query_limit for query_limit in _QUERY_LIMITS if query_limit < metrics.budget)]
        for query_limit in query_limits:
            stopped_attack_count = _count_stopped_attacks(metrics, query_limit)
            if 2 * stopped_attack_count >= attack_count:
                explanation = (
                    f"A limit of {query_limit:,} near-duplicate queries would have stopped {stopped_attack_count:,} of "
                    f"{format_count(attack_count, 'attack')}, unless an attacker uses several accounts."
                )
                yield NextStep("Limit each caller's queries.", explanation)
                return
        success_count = sum(row.queries <= query_limits[-1] for row in metrics.breaks)
        if 2 * success_count > attack_count:
            query_count_text = format_count(query_limits[-1], "query", "queries")
            explanation = (
                f"{success_count:,} of {format_count(attack_count, 'attack')} succeeded within {query_count_text}."
            )
            yield NextStep("A query limit is not enough.", explanation)

    def _suggest_fixed_eps(self) -> NextStep:
        ball = self.record.threat.ball
        median_distance, _ = find_curve_quantile(self.metrics.eps_curve_lower_bound, 0.5)
        explanation = (
            f"Half of the successes needed at most {ball.norm} {ball.metric.format_distance(median_distance)}. "
            "Attack costs, gates and sweeps require a fixed epsilon."
        )
        return NextStep(
            "Audit at a fixed epsilon.",
            explanation,
            self.command_builder.build_new_run_command("fixed", {"--eps": ball.metric.format_eps(median_distance)}),
        )

    def _suggest_adversarial_training(self) -> NextStep:
        explanation = "Generate new examples at each step; the saved files are not enough. Then audit and compare."
        vulnerable_class = find_vulnerable_class(self.metrics)
        if vulnerable_class:
            class_name, class_metrics = vulnerable_class
            explanation = (
                f"The least robust class is {class_name}, where {class_metrics.broken_count:,} of "
                f"{class_metrics.eligible_count:,} attacks succeeded. {explanation}"
            )
        return NextStep(
            "Use adversarial training.", explanation, self.command_builder.build_compare_command("hardened")
        )

    def _format_queries_and_cost(self, query_count: int) -> str:
        cost = self.metrics.compute_cost(query_count)
        query_count_text = f"{format_number(query_count)} queries"
        return f"{query_count_text}, costing {format_cost(cost, self.record.currency)}" if cost else query_count_text


def _count_stopped_attacks(metrics: Metrics, query_limit: int) -> int:
    """Count the images on which the attack is known not to succeed within `query_limit` queries."""
    late_success_count = sum(row.queries > query_limit for row in metrics.breaks)
    return late_success_count + metrics.held_count + metrics.abstained_count
