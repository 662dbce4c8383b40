"""Allow a run directory to resume only with its original settings, victim and images, or with an extension of them."""

import inspect
import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blindprobe.attacks.protocol import Attack
from blindprobe.attacks.surrogate import Surrogate
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.preflight.extension import (
    check_cap_covers_extension,
    is_limit_raised,
    revert_increased_settings,
)
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.errors import ImageError, UsageError
from blindprobe.formatting import join_truncated
from blindprobe.seeding import derive_key, hash_image
from blindprobe.store import metadata
from blindprobe.store.metadata import MetadataEntry
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import Status
from blindprobe.store.run_store import RunStore
from blindprobe.threat.model import ThreatModel
from blindprobe.victims.base import Victim
from blindprobe.victims.remote.key_patterns import hash_path_secrets

_MAX_LISTED_DIFFERENCES = 3
CODE_DIGEST_KEY = "code"  # a key of `VictimInfo.identity` that format versions 1 and 2 lack


def has_run_started(store: RunStore) -> bool:
    """Return whether a preflight has completed in `store`, so that it may contain rows."""
    return store.has_metadata(metadata.SETTINGS)


def check_run_directory(context: RunContext, samples: Sequence[Sample], surrogates: Sequence[Surrogate]) -> None:
    """Before any query, raise `UsageError` if the run directory belongs to a different audit."""
    store, identity = context.store, describe_victim(context.victim)
    _hash_stored_address(store)
    if not has_run_started(store):  # no attack has run yet, so keep only an unchanged service's clean queries
        if not context.victim.info.is_remote or list_differences(
            store.get_metadata(metadata.VICTIM_IDENTITY), identity
        ):
            store.delete_all_responses()
        store.set_metadata(metadata.VICTIM_IDENTITY, identity)
        store.set_metadata(metadata.IMAGES, describe_images(samples))
        return
    settings = describe_settings(context.plan, context.plan.threat, surrogates)
    if not context.plan.has_explicit_goal:  # the default goal depends on the responses, and is compared later
        settings["--goal"] = store.get_metadata(metadata.SETTINGS)["--goal"]
    check_settings(store, settings)
    if CODE_DIGEST_KEY not in store.get_metadata(metadata.VICTIM_IDENTITY):
        identity.pop(CODE_DIGEST_KEY, None)
    check_metadata_matches(store, metadata.VICTIM_IDENTITY, identity)
    _check_images(store, samples, has_higher_limit=is_limit_raised(store.get_metadata(metadata.SETTINGS), settings))
    check_cap_covers_extension(context, settings)
    for sample in samples:
        _check_pixels(context, sample.name, sample.source)


def _check_images(store: RunStore, samples: Sequence[Sample], *, has_higher_limit: bool) -> None:
    """Raise `UsageError` unless `samples` are the stored images, except for unreadable ones that were deleted.

    Images may be added if `--limit` now admits them, or if a failed positive control requested one.
    """
    names, rows = {sample.name for sample in samples}, store.load_rows()
    deleted_names = {
        row.image
        for row in rows
        if row.image not in names and row.status is Status.ERROR and store.get_pixel_digest(row.image) is None
    }
    expected_images = {
        name: entry for name, entry in store.get_metadata(metadata.IMAGES).items() if name not in deleted_names
    }
    has_new_sample = has_higher_limit or (
        deleted_names and store.get_metadata(metadata.SETTINGS)["--limit"] is not None
    )
    can_add_images = has_new_sample or any(row.reason_code == ReasonCode.POSITIVE_CONTROL_FAILED for row in rows)
    if differences := list_differences(
        expected_images, describe_images(select_stored_samples(store, samples) if can_add_images else samples)
    ):
        raise create_mismatch_error(
            store, f"other images ({join_truncated(differences, _MAX_LISTED_DIFFERENCES, '; ')})"
        )


def check_settings(store: RunStore, settings: Mapping[str, Any]) -> None:
    check_metadata_matches(
        store, metadata.SETTINGS, revert_increased_settings(store.get_metadata(metadata.SETTINGS), settings)
    )


def _hash_stored_address(store: RunStore) -> None:
    """Hash any API key in the stored URL's path, which format versions 1 and 2 stored in plain text."""
    identity = store.get_metadata(metadata.VICTIM_IDENTITY)
    if "address" in identity:
        store.set_metadata(metadata.VICTIM_IDENTITY, {**identity, "address": hash_path_secrets(identity["address"])})


def select_stored_samples(store: RunStore, samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples` without those that a higher `--limit` has added."""
    stored_images = store.get_metadata(metadata.IMAGES)
    return [sample for sample in samples if sample.name in stored_images]


def create_mismatch_error(store: RunStore, difference: str) -> UsageError:
    return UsageError(f"{store.directory} contains a run with {difference}. Revert that change, or pass another --out")


def describe_victim(victim: Victim) -> dict[str, object]:
    class_names_digest = derive_key(sorted(victim.info.class_names.declared_aliases.items()))
    return {
        **victim.info.identity,
        "resize and crop": asdict(victim.info.geometry),
        "class names": class_names_digest,
        "scores": victim.info.score_scale,
    }


def describe_settings(plan: AuditPlan, threat: ThreatModel, surrogates: Sequence[Surrogate]) -> dict[str, object]:
    options = plan.options
    return threat.to_options() | {
        "--attack": {spec: _describe_attack(spec, attack) for spec, attack in plan.attacks.items()},
        "--access scores": options.access == "scores",
        "--refusal": sorted(options.refusal),
        "--seed": options.seed,
        "--surrogates": [f"{surrogate.name} {surrogate.identity[:12]}" for surrogate in surrogates],
        "--limit": options.limit,
    }


def _describe_attack(spec: str, attack: Attack) -> str:
    """Return `repr(attack)`, followed for a user-defined attack by a hash of its source file."""
    source = inspect.getsourcefile(type(attack)) if spec.startswith("py:") else None
    return repr(attack) + (f" in code {derive_key(Path(source).read_bytes().hex())[:8]}" if source else "")


def describe_images(samples: Sequence[Sample]) -> dict[str, object]:
    """Return the labels and initial image of each sample by name, in input order, which is the order of the rows."""
    return {
        sample.name: {
            "label": sample.true_labels,
            "target": sample.target_labels,
            "start": sample.initial_source and sample.initial_source.name,
        }
        for sample in samples
    }


def list_differences(stored_values: Mapping[str, Any], current_values: Mapping[str, Any]) -> list[str]:
    """Describe each key that differs between `stored_values` and `current_values`, including nested keys."""
    current_values = json.loads(json.dumps(current_values))
    differences = [f"{key}, which is now missing" for key in stored_values if key not in current_values]
    differences += [f"no {key}" for key in current_values if key not in stored_values]
    for key in (key for key in current_values if key in stored_values and stored_values[key] != current_values[key]):
        if isinstance(stored_values[key], dict) and isinstance(current_values[key], dict):
            differences += [
                f"{key}: {difference}" for difference in list_differences(stored_values[key], current_values[key])
            ]
        else:
            differences.append(f"{key} {reprlib.repr(stored_values[key])}, not {reprlib.repr(current_values[key])}")
    return differences


def check_metadata_matches(store: RunStore, entry: MetadataEntry[Any], current_values: Mapping[str, Any]) -> None:
    """Raise `UsageError` if `current_values` differs from the stored value of `entry`."""
    if differences := list_differences(store.get_metadata(entry), current_values):
        raise create_mismatch_error(
            store, f"other {entry.key} ({join_truncated(differences, _MAX_LISTED_DIFFERENCES, '; ')})"
        )


def get_initial_image_key(sample: Sample) -> str:
    """Return the key under which the pixel digest of the initial image of `sample` is stored. It must not change."""
    return f"the start of {sample.name}"


def record_pixel_digest(store: RunStore, name: str, preprocessed_image: PreprocessedImage) -> None:
    store.save_pixel_digest(name, hash_image(preprocessed_image.frame))


def check_initial_image_pixels(context: RunContext, samples: Sequence[Sample]) -> None:
    for sample in samples:
        if sample.initial_source is not None:
            _check_pixels(context, get_initial_image_key(sample), sample.initial_source)


def _check_pixels(context: RunContext, name: str, source: ImageSource) -> None:
    stored_digest = context.store.get_pixel_digest(name)
    if stored_digest is None:
        return
    try:
        has_same_pixels = hash_image(context.preprocess_image(source).frame) == stored_digest
    except ImageError as error:
        raise create_mismatch_error(context.store, f"an image that can no longer be read ({error})") from None
    if not has_same_pixels:
        raise create_mismatch_error(context.store, f"other images (the pixels of {name} have changed)")
