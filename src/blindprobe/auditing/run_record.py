"""Create the run record, restore it on resume, and keep it up to date."""

import platform
import sys
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime

from blindprobe import __version__
from blindprobe.auditing.clean_evaluation import join_label_names
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight import resume
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.preparation import PreparedAudit
from blindprobe.auditing.white_box_pass import (
    discard_legacy_results,
    get_white_box_skip_reason,
    is_white_box_applicable,
)
from blindprobe.formatting import format_count
from blindprobe.responses.schema import ScoreScale
from blindprobe.store import metadata
from blindprobe.store.record import RunRecord
from blindprobe.store.run_store import RunStore
from blindprobe.victims.geometry import DEFAULT_MAX_SIDE

UNCHECKED_VICTIM_MESSAGE = "the check that the model is unchanged has not completed; repeat the command"

# The libraries that affect a victim's responses or the pixels that it receives.
_RECORDED_LIBRARIES = ("numpy", "PIL", "onnxruntime", "torch", "torchvision", "timm", "transformers")


def create_record(audit: PreparedAudit) -> RunRecord:
    """Return the record of `audit`, with the fields that are known before any query."""
    plan, victim, options = audit.plan, audit.victim, audit.plan.options
    label_names = [
        join_label_names(sample.true_labels, victim.info.class_names) for sample in audit.samples if sample.true_labels
    ]
    return RunRecord(
        victim=victim.info.description,
        identity=dict(victim.info.identity),
        images=audit.images_description,
        image_count=len(audit.samples),
        dataset_size=audit.dataset_size,
        class_sizes=dict(Counter(label_names)),
        attacks={spec: {} for spec in plan.attacks},
        threat=plan.threat,
        seed=options.seed,
        white_box_attacks=[spec for spec, attack in plan.attacks.items() if attack.needs.gradients],
        white_box_skip_reason=get_white_box_skip_reason(plan, victim),
        is_white_box_applicable=is_white_box_applicable(plan, victim),
        geometry=asdict(victim.info.geometry),
        price=options.price,
        currency=options.currency or "",
        max_queries=options.max_queries,
        max_cost=options.max_cost,
        fail_above=options.fail_above,
        min_robust_accuracy=options.min_robust_accuracy,
        notices=[*victim.info.notices, *audit.notices],
        start_time=get_timestamp(),
        version=__version__,
        versions=get_library_versions(),
    )


def restore_record(store: RunStore, record: RunRecord) -> None:
    """Copy the findings of earlier invocations into `record`, so that they survive an abort during the preflight."""
    if not resume.has_run_started(store) or not store.has_metadata(metadata.RUN_RECORD):
        return
    stored_record = store.load_record()
    if stored_record.is_white_box_applicable is None:
        discard_legacy_results(store)
    record.attacks, record.threat, record.surrogates = (
        stored_record.attacks,
        stored_record.threat,
        stored_record.surrogates,
    )
    record.response_description, record.is_stochastic, record.image_sizes = (
        stored_record.response_description,
        stored_record.is_stochastic,
        stored_record.image_sizes,
    )
    record.elapsed_seconds, record.token_counts = stored_record.elapsed_seconds, stored_record.token_counts
    record.start_time = stored_record.start_time
    record.missing_evidence = UNCHECKED_VICTIM_MESSAGE  # Cleared once the victim's identity is confirmed.


def add_preflight_results(
    record: RunRecord, context: RunContext, preflight: PreflightResult, reused_row_count: int
) -> None:
    record.attacks = {spec: attack.get_parameters(preflight.threat) for spec, attack in context.plan.attacks.items()}
    record.threat = preflight.threat
    record.surrogates = [surrogate.name for surrogate in preflight.surrogates]
    record.notices += _build_notices(context, preflight, reused_row_count)


def save_record(store: RunStore, record: RunRecord, preflight: PreflightResult | None) -> None:
    """Store `record` with the victim's current properties. Without a preflight, it keeps the restored ones."""
    if preflight is not None:
        record.response_description, record.is_stochastic = (
            str(preflight.properties),
            preflight.properties.is_stochastic,
        )
    store.save_record(record)


def _build_notices(context: RunContext, preflight: PreflightResult, reused_row_count: int) -> list[str]:
    notices = [
        f"The surrogate {name} is excluded, because it has the same weights as the audited model."
        for name in preflight.identical_surrogates
    ]
    if context.victim.info.geometry.has_default_size_limit:
        notices.append(
            "The model's input size is unknown, so images keep their size, except that those over "
            f"{DEFAULT_MAX_SIDE} px are downscaled to that. Pass --size to set it."
        )
    schema, victim = preflight.properties.schema, context.victim
    is_scale_inferred = schema.scale is ScoreScale.LOGITS and victim.info.score_scale is None
    if (
        is_scale_inferred
        and not victim.info.class_names
        and not any(sample.true_labels for sample in preflight.samples)
    ):
        notices.append(
            f"The model's outputs are interpreted as the logits of {schema.class_count} classes, which no label "
            "or class name confirms. If they are an embedding, the result is meaningless."
        )
    if reused_row_count:
        evidence = "the hash of its weights" if context.victim.has_weights_hash else "its responses to stored images"
        notices.append(
            f"Reusing {format_count(reused_row_count, 'finished row')} in {context.store.directory}; the model "
            f"was identified by {evidence}. For a new audit, pass another --out."
        )
    return notices


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of those `_RECORDED_LIBRARIES` that this process has imported."""
    versions = {"Python": platform.python_version()}
    for name in _RECORDED_LIBRARIES:
        version = getattr(sys.modules.get(name), "__version__", None)
        if version is not None:
            versions[name] = str(version)
    return versions
