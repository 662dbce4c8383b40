"""Open and validate an audit's inputs, and obtain consent for its cost, before any query is sent."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blindprobe.attacks.surrogate import Surrogate
from blindprobe.auditing.consent import compute_query_cap, format_cost_notice, require_consent
from blindprobe.auditing.label_resolution import resolve_labels
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.time_limit import TimeLimit
from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.data.labels import split_labels
from blindprobe.data.loading import load_dataset, load_initial_images, reject_unused_target_column
from blindprobe.data.sampling import select_stratified_subset
from blindprobe.devices import CPU_DEVICE
from blindprobe.engine.accounting import PROBE_BUDGET, compute_max_query_count, get_control_budget
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT
from blindprobe.engine.workers.cluster import Cluster, join_cluster
from blindprobe.options.audit import AuditOptions
from blindprobe.surrogates.loading import load_surrogates
from blindprobe.threat.goal import GoalSpec
from blindprobe.victims.base import Victim
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.dataset_classes import (
    apply_dataset_class_names,
    map_to_previous_classes,
    translate_sample_labels,
)
from blindprobe.victims.factory import open_victim


@dataclass(frozen=True)
class PreparedAudit:
    """The opened and validated inputs of a run. No query has been sent yet."""

    plan: AuditPlan
    victim: Victim
    images_description: str  # the path or type name that the record shows
    dataset_size: int  # the number of images before `--limit` was applied
    samples: Sequence[Sample]  # The audited samples, in input order
    initial_pool: Sequence[Sample]  # images that are not audited, but may serve as initial images
    # Maps each numeric label to the name of the preceding class, to diagnose off-by-one labels
    previous_classes: dict[str, str]
    surrogates: Sequence[Surrogate]
    notices: Sequence[str]
    cluster: Cluster | None
    time_limit: TimeLimit | None
    has_command_line: bool  # the victim and images were given as strings, so a command can reproduce the run

    def build_command(self, name: str, output_directory: Path, *extra_arguments: str) -> list[str]:
        """Return the arguments of the subcommand `name` that reproduces this audit, or [] if there is none."""
        if not self.has_command_line:
            return []
        arguments = [
            self.victim.info.description,
            self.images_description,
            "--out",
            str(output_directory),
            *extra_arguments,
        ]
        return ["blindprobe", name, *arguments, *self.plan.to_arguments(), *self.victim.info.service_arguments]


@contextmanager
def prepare_audit(
    victim_spec: Any,
    images: Any,
    options: AuditOptions,
    *,
    transform: Callable[..., Any] | None,
    objects_by_name: Mapping[str, object] | None,
    run_count: int = 1,
    transfer_check_count: int = 0,
) -> Iterator[PreparedAudit]:
    """Open the dataset, victim and surrogates, and require consent to the worst-case cost.

    That cost covers `run_count` runs, and `transfer_check_count` verifications of transferred examples per image.
    """
    time_limit = TimeLimit.from_duration(options.max_time)
    plan = AuditPlan.from_options(options, objects_by_name)
    compute_query_cap(options)  # rejects an invalid cap before the slow loading of the model
    notices: list[str] = []
    dataset = load_dataset(images, notices.append, options)
    samples, initial_dataset = _select_samples(dataset, plan)
    with ExitStack() as resources:
        cluster = resources.enter_context(join_cluster(options.ray, options.device)) if options.ray else None
        victim = resources.enter_context(closing(_open_victim(victim_spec, plan, cluster, transform)))
        victim = apply_dataset_class_names(dataset, victim, notices.append)
        samples = _resolve_samples(
            samples, dataset.class_names, victim.info.class_names, plan.threat.goal, notices.append
        )
        initial_pool = _resolve_samples(
            initial_dataset.samples,
            initial_dataset.class_names,
            victim.info.class_names,
            plan.threat.goal,
            lambda _: None,
        )

        queries_per_image = compute_max_query_count(
            len(plan.attacks), options.budget, uses_initial_image=plan.threat.goal.is_targeted, is_stochastic=True
        )
        initial_query_count = len(initial_pool) if plan.threat.goal.is_targeted else 0
        max_sent_count = run_count * (
            len(samples) * queries_per_image + initial_query_count + PROBE_BUDGET + get_control_budget(options.budget)
        )
        # Each transfer check queries the example and the clean image, up to `STOCHASTIC_REPEAT_COUNT` times each.
        max_sent_count += len(samples) * transfer_check_count * 2 * STOCHASTIC_REPEAT_COUNT
        require_consent(victim, max_sent_count, options)
        if victim.info.is_remote or options.price:
            notices.append(format_cost_notice(max_sent_count, options))
        yield PreparedAudit(
            plan=plan,
            victim=victim,
            images_description=os.fspath(images) if _is_string_or_path(images) else f"<{type(images).__name__}>",
            dataset_size=len(dataset.samples),
            samples=samples,
            initial_pool=initial_pool,
            surrogates=load_surrogates(plan.surrogates, CPU_DEVICE if cluster else options.device),
            previous_classes=map_to_previous_classes(dataset, victim.info.class_names),
            notices=notices,
            cluster=cluster,
            time_limit=time_limit,
            has_command_line=_is_string_or_path(victim_spec)
            and _is_string_or_path(images)
            and not transform
            and not objects_by_name,
        )


def _is_string_or_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _open_victim(
    victim_spec: Any, plan: AuditPlan, cluster: Cluster | None, transform: Callable[..., Any] | None
) -> Victim:
    if isinstance(victim_spec, Victim):
        return victim_spec
    should_use_torch = any(attack.needs.gradients for attack in plan.attacks.values()) or bool(
        cluster and cluster.gpu_count
    )
    # On a cluster, `--device` applies to the workers. The main process only sends clean queries.
    options = replace(plan.options, device=CPU_DEVICE) if cluster else plan.options
    return open_victim(victim_spec, options, plan.threat.pixels, transform=transform, should_use_torch=should_use_torch)


def _select_samples(dataset: Dataset, plan: AuditPlan) -> tuple[list[Sample], Dataset]:
    """Return the samples to audit, and the pool of initial images."""
    options = plan.options
    samples = select_stratified_subset(dataset.samples, options.limit, options.seed)
    if not plan.threat.goal.is_targeted:
        reject_unused_target_column(dataset, options)
        selected_names = {sample.name for sample in samples}
        pool_samples = load_initial_images(options.starts, options).samples if options.starts else dataset.samples
        initial_pool = [
            Sample(sample.source) for sample in pool_samples if options.starts or sample.name not in selected_names
        ]
        return [replace(sample, target_labels=(), initial_source=None) for sample in samples], Dataset(initial_pool)
    target_labels = split_labels(options.target or "")
    samples = [replace(sample, target_labels=sample.target_labels or target_labels) for sample in samples]
    if options.starts:
        return samples, load_initial_images(options.starts, options)
    audited_names = {sample.name for sample in samples}
    return samples, replace(
        dataset,
        samples=[sample for sample in dataset.samples if sample.name not in audited_names and sample.true_labels],
    )


def _resolve_samples(
    samples: Sequence[Sample],
    dataset_classes: Sequence[str],
    class_names: ClassNames,
    goal: GoalSpec,
    notify: NoticeCallback,
) -> list[Sample]:
    return [
        resolve_labels(sample, class_names, goal)
        for sample in translate_sample_labels(class_names, samples, dataset_classes, notify)
    ]
