"""Transfer of adversarial examples from stricter configurations to looser ones.

Without it, an attacker with less access could appear to succeed on more images. A transferred example is verified like
any other. It used none of the looser configuration's attack queries, so it is stored separately from its rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blindprobe.arrays import Array
from blindprobe.auditing.auxiliary_queries import query_image_unbatched
from blindprobe.auditing.clean_evaluation import CleanEvaluation, evaluate_clean_image
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.data.dataset import Sample
from blindprobe.engine.accounting import unwrap_responses
from blindprobe.engine.journal import Journal
from blindprobe.engine.scheduler import Job, QueryCoroutine
from blindprobe.engine.trial import CLEAN_CHECK_REASON
from blindprobe.engine.verification import SavedExample, verify_example
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import ImageError, RunAborted, VictimError
from blindprobe.report.api import Results
from blindprobe.responses.response import Response
from blindprobe.seeding import derive_key, hash_image
from blindprobe.serialization import from_dict, pin_key, to_dict
from blindprobe.store import metadata
from blindprobe.store.images import build_image_path, hash_file
from blindprobe.store.row import Status
from blindprobe.store.run_store import RunStore

_SUBDIRECTORY = "carried"  # subdirectory for transferred examples; stored in paths and journal keys
_TRANSFER_ELIGIBLE_STATUSES = (Status.HELD, Status.UNSTABLE, Status.ABSTAINED, Status.GAVE_UP)


@dataclass(frozen=True)
class TransferredExample:
    image: str
    file: str  # relative to the looser configuration's run directory
    file_hash: str
    source: str  # the name of the stricter configuration's run directory
    repeat_count: int = field(metadata=pin_key("repeats"))  # the number of verification queries


def load_transferred_examples(results: Results) -> list[TransferredExample]:
    """Return the valid transferred examples for images on which the attacks of `results` did not succeed.

    An example is valid if its file is intact and, for a stochastic victim, it was verified with repeated queries.
    """
    with RunStore(results.folder) as store:
        examples = [
            from_dict(TransferredExample, values)
            for values in store.get_metadata(metadata.TRANSFERRED_EXAMPLES).values()
        ]
        is_stochastic = VictimProperties.from_store(store).is_stochastic
    return [
        example
        for example in sorted(examples, key=lambda example: example.image)
        if results.metrics.statuses.get(example.image) in _TRANSFER_ELIGIBLE_STATUSES
        and (example.repeat_count > 1 or not is_stochastic)
        and (results.folder / example.file).is_file()
        and hash_file(results.folder / example.file) == example.file_hash
    ]


def find_transfer_candidates(
    results: Results, stricter_runs: Sequence[Results]
) -> dict[str, list[tuple[Results, str]]]:
    """Return (run, file) for each adversarial example of `stricter_runs`, by image, if `results` has none for it."""
    transferred_images = {example.image for example in load_transferred_examples(results)}
    candidates = defaultdict(list)
    for run in stricter_runs:
        for row in run.metrics.breaks:
            if (
                results.metrics.statuses.get(row.image) in _TRANSFER_ELIGIBLE_STATUSES
                and row.image not in transferred_images
            ):
                candidates[row.image].append((run, row.file))
    return candidates


def transfer_examples(
    context: RunContext, preflight: PreflightResult, candidates: dict[str, list[tuple[Results, str]]]
) -> None:
    """Store the first of each image's `candidates` that passes verification.

    Raises `RunAborted` if a candidate could not be evaluated.
    """
    context.scheduler.run_jobs(
        _transfer_example_for_sample(context, preflight, sample, candidates[sample.name])
        for sample in preflight.samples
        if sample.name in candidates
    )


def _transfer_example_for_sample(
    context: RunContext, preflight: PreflightResult, sample: Sample, candidates: Sequence[tuple[Results, str]]
) -> Job:
    store = context.store
    try:
        clean_evaluation = yield from evaluate_clean_image(context, preflight.threat, preflight.properties, sample)
        file = build_image_path(sample.name, _SUBDIRECTORY, clean_evaluation.preprocessed_image.suffix)
        for run, source_file in candidates:
            repeat_count = yield from _verify_transfer(
                context, preflight, clean_evaluation, run.folder / source_file, store.directory / file
            )
            if repeat_count:
                example = TransferredExample(
                    sample.name, file, hash_file(store.directory / file), run.folder.name, repeat_count
                )
                store.set_metadata(
                    metadata.TRANSFERRED_EXAMPLES,
                    store.get_metadata(metadata.TRANSFERRED_EXAMPLES) | {sample.name: to_dict(example)},
                )
                return
    except (ImageError, VictimError) as error:
        context.scheduler.abort_run(
            RunAborted(f"cannot verify a transferred adversarial example for {sample.name}: {error}")
        )


def _verify_transfer(
    context: RunContext,
    preflight: PreflightResult,
    clean_evaluation: CleanEvaluation,
    source_path: Path,
    destination_path: Path,
) -> QueryCoroutine[int]:
    """Copy `source_path` to `destination_path` and verify it.

    Returns the number of verification queries. If verification fails, deletes the copy and returns 0.
    """
    preprocessed_image, properties = clean_evaluation.preprocessed_image, preflight.properties
    example = SavedExample.save_and_reload_image(
        preprocessed_image.load_image(source_path), destination_path, preprocessed_image, preflight.threat.ball
    )
    job_key = derive_key(_SUBDIRECTORY, hash_image(example.victim_input).hex())
    journal = Journal(context.store, job_key)

    def query_image_with_journal(image: Array, count: int) -> QueryCoroutine[list[Response]]:
        return unwrap_responses(
            (yield from journal.query_images([image] * count, [hash_image(image)] * count, is_unbatched=True))
        )

    repeat_count = 0
    try:
        verification = yield from verify_example(
            example,
            preflight.threat.ball,
            clean_evaluation.baseline,
            properties,
            query_image_with_journal,
            query_image_unbatched,
        )
        if verification.is_verified:
            repeat_count = len(verification.responses)
        elif verification.clean_check:
            context.store.delete_responses(job_key)
            raise VictimError(CLEAN_CHECK_REASON.message)
    finally:
        if not repeat_count:
            destination_path.unlink(missing_ok=True)
    return repeat_count
