"""The steps of the preflight, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from blindprobe.attacks.protocol import StartUse
from blindprobe.attacks.registry import ATTACKS, make_attack
from blindprobe.attacks.surrogate import Surrogate
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.preflight import resume
from blindprobe.auditing.preflight.extension import extend_run
from blindprobe.auditing.preflight.identical_surrogates import find_identical_surrogates
from blindprobe.auditing.preflight.labels import check_labels
from blindprobe.auditing.preflight.probing import (
    MAX_PREFLIGHT_SAMPLES,
    REPEAT_PROBE_COUNT,
    CleanQuery,
    build_schema_hints,
    detect_properties,
    detect_schema,
    query_first_samples,
)
from blindprobe.auditing.preflight.surrogate_config import SurrogateConfig, choose_surrogate_config
from blindprobe.auditing.preflight.target_assignment import assign_targets, restore_assignments, save_assignments
from blindprobe.auditing.preflight.victim_identity import IdentityStatus, check_victim_identity
from blindprobe.data.dataset import Sample
from blindprobe.engine.accounting import compute_max_query_count
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import ResponseSchema
from blindprobe.serialization import from_dict, to_dict
from blindprobe.store import metadata
from blindprobe.threat.model import ThreatModel, check_score_bounds_scale, choose_default_goal

_TYPICAL_PROBE_COUNT = 8


@dataclass(frozen=True)
class PreflightResult:
    """The threat model, victim properties, samples and surrogates that the attacks will use."""

    threat: ThreatModel
    properties: VictimProperties
    samples: Sequence[Sample]  # The samples, with their assigned target classes and initial images
    clean_queries: Sequence[CleanQuery]  # the first responses of the run
    surrogates: Sequence[Surrogate] = ()
    # The names of the surrogates that were excluded for having the victim's weights
    identical_surrogates: Sequence[str] = ()
    surrogate_config: SurrogateConfig = field(default_factory=SurrogateConfig)
    initial_pool: Sequence[Sample] = ()  # images that are not audited, and may supply the positive control
    # Whether the victim is the one that produced the stored rows
    identity_status: IdentityStatus = IdentityStatus.CONFIRMED


def run_preflight(
    context: RunContext,
    samples: Sequence[Sample],
    initial_pool: Sequence[Sample] = (),
    surrogates: Sequence[Surrogate] = (),
    images: Mapping[str, object] | None = None,
    reference: PreflightResult | None = None,
) -> PreflightResult:
    """Probe the victim, or restore and check the stored findings. Call `resume.check_run_directory` first.

    `samples` are in attack order. `images` describes them in row order, for a run that may have been extended.
    `reference` is the preflight of the same model without a defence; its surrogate selection is reused, because a
    defence may hide what the labels mean and which surrogate is identical to the model.
    """
    store, is_resuming = context.store, resume.has_run_started(context.store)
    try:
        preflight = (
            _restore_preflight(context, samples, surrogates)
            if is_resuming
            else _probe_victim(context, samples, surrogates, reference)
        )
    except VictimError as error:
        raise UsageError(str(error)) from error
    usable_surrogates = [
        surrogate for surrogate in preflight.surrogates if surrogate.name not in preflight.identical_surrogates
    ]
    threat = replace(
        preflight.threat, has_gradients=context.victim.info.has_gradients, has_surrogates=bool(usable_surrogates)
    )
    _check_attacks(context.plan, threat)
    assigned_samples = samples
    if threat.goal.is_targeted:
        start_use = StartUse.REQUIRED if context.plan.requires_initial_images else context.plan.get_start_use(threat)
        assigned_samples = restore_assignments(context, samples, initial_pool)
        assigned_samples = assign_targets(
            context, preflight.properties.schema, assigned_samples, initial_pool, start_use
        )
    settings = resume.describe_settings(context.plan, threat, surrogates)
    if is_resuming:
        resume.check_settings(store, settings)
        if preflight.surrogate_config.encoders:
            resume.check_metadata_matches(store, metadata.ENCODER_IDENTITIES, _get_encoder_identities(preflight))
        resume.check_initial_image_pixels(context, assigned_samples)
        samples_by_name = {sample.name: sample for sample in assigned_samples}
        clean_queries = [replace(query, sample=samples_by_name[query.sample.name]) for query in preflight.clean_queries]
        preflight = replace(
            preflight,
            identity_status=check_victim_identity(
                context, threat, preflight.properties, assigned_samples, clean_queries
            ),
        )
        extend_run(store, settings, images or {})
    else:
        with store.open_transaction():
            store.set_metadata(metadata.IDENTICAL_SURROGATES, preflight.identical_surrogates)
            store.set_metadata(metadata.SURROGATE_CONFIGURATION, to_dict(preflight.surrogate_config))
            store.set_metadata(metadata.ENCODER_IDENTITIES, _get_encoder_identities(preflight))
            preflight.properties.save_to_store(store)
            store.set_metadata(metadata.SETTINGS, settings)
    if threat.goal.is_targeted:
        save_assignments(store, assigned_samples)
    return replace(
        preflight, threat=threat, samples=assigned_samples, surrogates=usable_surrogates, initial_pool=initial_pool
    )


def _probe_victim(
    context: RunContext, samples: Sequence[Sample], surrogates: Sequence[Surrogate], reference: PreflightResult | None
) -> PreflightResult:
    hints = build_schema_hints(context.plan, context.victim, samples)
    clean_queries = query_first_samples(context, samples, _get_clean_query_count(context), hints)
    schema = detect_schema(context, clean_queries, hints)
    threat = _resolve_threat_model(context, schema)
    check_labels(samples, clean_queries, schema, threat.goal, context.victim.info.class_names)
    properties = detect_properties(context, clean_queries, schema)
    config = (
        reference.surrogate_config
        if reference
        else choose_surrogate_config(context, samples, clean_queries, schema, surrogates)
    )
    surrogates = [*surrogates, *config.load_encoders(context)]
    identical_surrogates = (
        reference.identical_surrogates
        if reference
        else find_identical_surrogates(context, surrogates, clean_queries, schema)
    )
    return PreflightResult(threat, properties, samples, clean_queries, surrogates, identical_surrogates, config)


def _restore_preflight(
    context: RunContext, samples: Sequence[Sample], surrogates: Sequence[Surrogate]
) -> PreflightResult:
    hints = build_schema_hints(context.plan, context.victim, samples)
    properties = VictimProperties.from_store(context.store, hints.vocabulary)
    clean_queries = query_first_samples(
        context, resume.select_stored_samples(context.store, samples), REPEAT_PROBE_COUNT, hints
    )
    threat = _resolve_threat_model(context, properties.schema)
    config = from_dict(SurrogateConfig, context.store.get_metadata(metadata.SURROGATE_CONFIGURATION))
    surrogates = [*surrogates, *config.load_encoders(context)]
    identical_surrogates = context.store.get_metadata(metadata.IDENTICAL_SURROGATES)
    return PreflightResult(threat, properties, samples, clean_queries, surrogates, identical_surrogates, config)


def _get_encoder_identities(preflight: PreflightResult) -> dict[str, str]:
    return {
        surrogate.name: surrogate.identity
        for surrogate in preflight.surrogates
        if surrogate.name in preflight.surrogate_config.encoders
    }


def _get_clean_query_count(context: RunContext) -> int:
    """Return how many clean images to query, limited to the number that the cap is certain to cover."""
    plan, counter = context.plan, context.counter
    queries_per_image = compute_max_query_count(
        len(plan.attacks), plan.threat.budget, uses_initial_image=False, is_stochastic=False
    )
    if counter.remaining_query_count < queries_per_image + _TYPICAL_PROBE_COUNT:
        raise counter.create_cap_error(queries_per_image + _TYPICAL_PROBE_COUNT)
    return int(min(MAX_PREFLIGHT_SAMPLES, (counter.remaining_query_count - _TYPICAL_PROBE_COUNT) / queries_per_image))


def _resolve_threat_model(context: RunContext, schema: ResponseSchema) -> ThreatModel:
    threat, victim = context.plan.threat, context.victim
    if not context.plan.has_explicit_goal:
        goal = choose_default_goal(
            schema,
            is_multi_label_service=victim.info.is_multi_label and victim.info.is_remote,
            is_content_filter=victim.info.is_content_filter,
        )
        threat = replace(threat, goal=goal)
    check_score_bounds_scale(threat, schema, is_scale_explicit=victim.info.score_scale is not None)
    return threat.with_schema(schema)


def _check_attacks(plan: AuditPlan, threat: ThreatModel) -> None:
    """Raise `UsageError`, listing the usable attacks, if an attack of `plan` does not support `threat`."""
    for spec, attack in plan.attacks.items():
        reason = attack.refusal(threat)
        if reason is None:
            continue
        usable_names = [name for name in ATTACKS if make_attack(name).refusal(threat) is None]
        message = f"{spec} cannot be used: {reason}. Usable attacks: {', '.join(usable_names) or 'none'}."
        can_list_all_classes = threat.access.has_scores and plan.options.access is None
        if can_list_all_classes and attack.refusal(replace(threat, access=Access())) is None:
            message += " If the model's responses list every class, pass --access scores."
        raise UsageError(message)
