"""Select the stratified subset of a dataset for `--limit`."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence

from blindprobe.data.dataset import Sample
from blindprobe.errors import UsageError


def select_stratified_subset(samples: Sequence[Sample], sample_count: int | None, seed: int) -> list[Sample]:
    """Return `sample_count` samples, selected round-robin across classes, in their original order. None selects all.

    The selection depends only on `seed`, names and labels. So it is independent of the order of `samples`, and the
    subset for a larger `sample_count` contains the subset for a smaller one.
    """
    if sample_count is None or sample_count >= len(samples):
        return list(samples)
    if sample_count < 1:
        raise UsageError(f"--limit must be at least 1, got {sample_count}")

    def compute_seeded_hash(text: str) -> bytes:
        return hashlib.sha256(f"{seed}/{text}".encode(errors="surrogatepass")).digest()

    samples_by_class: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: compute_seeded_hash(sample.seed_key)):
        samples_by_class["|".join(sorted(sample.true_labels))].append(sample)
    round_robin_groups = itertools.zip_longest(
        *(samples_by_class[label] for label in sorted(samples_by_class, key=compute_seeded_hash))
    )
    # `zip_longest` pads an exhausted class with None.
    interleaved_names = (sample.name for sample_group in round_robin_groups for sample in sample_group if sample)
    selected_names = set(itertools.islice(interleaved_names, sample_count))
    return [sample for sample in samples if sample.name in selected_names]
