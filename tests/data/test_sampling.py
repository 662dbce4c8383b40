from collections import Counter

import pytest

from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.data.sampling import select_stratified_subset
from blindprobe.errors import UsageError

CLASS_SIZES = {"cat": 30, "dog": 10, "rare": 1}
SAMPLES = [
    Sample(ImageSource(f"{label}/{index}", None), (label,))
    for label, size in CLASS_SIZES.items()
    for index in range(size)
]


def get_sample_names(samples):
    return {sample.name for sample in samples}


def test_subset_is_stratified_by_class():
    subset = select_stratified_subset(SAMPLES, 9, 0)
    assert Counter(sample.true_labels[0] for sample in subset) == {"cat": 4, "dog": 4, "rare": 1}


def test_subset_depends_on_seed_but_not_on_order():
    assert (
        get_sample_names(select_stratified_subset(SAMPLES, 8, 1))
        == get_sample_names(select_stratified_subset(SAMPLES[::-1], 8, 1))
        != get_sample_names(select_stratified_subset(SAMPLES, 8, 2))
    )


def test_every_class_can_be_selected_when_count_is_below_class_count():
    assert {select_stratified_subset(SAMPLES, 1, seed)[0].true_labels[0] for seed in range(20)} == set(CLASS_SIZES)


def test_larger_subset_contains_smaller_subset():
    assert get_sample_names(select_stratified_subset(SAMPLES, 5, 0)) < get_sample_names(
        select_stratified_subset(SAMPLES, 12, 0)
    )


def test_count_can_exceed_dataset_size_but_not_be_zero():
    assert select_stratified_subset(SAMPLES, 10**30, 0) == select_stratified_subset(SAMPLES, None, 0) == SAMPLES
    with pytest.raises(UsageError, match="--limit"):
        select_stratified_subset(SAMPLES, 0, 0)
