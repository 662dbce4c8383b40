"""Query counts are exact, and the same seed gives the same results."""

import json

import numpy as np
import pytest
from support.models import (
    FADE,
    LARGE_MARGIN,
    NOISE,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses_and_queries,
    load_saved_image,
    logits,
    make_image,
    make_labeled_images,
    write_dataset,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("budget", [1, 7, 100])
@pytest.mark.parametrize("attack", ["auto", "square", f"{NOISE}:step=3"])
def test_query_count_respects_budget_and_sent_count_matches_model(run_audit, attack, budget):
    model = RecordingModel()
    results = run_audit(
        model, make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN), attack=attack, budget=budget
    )
    # The first query of `auto` changes the brightness, to which this model's scores are invariant.
    expected_status = "gave_up" if (attack, budget) == ("auto", 1) else "held"
    assert get_statuses_and_queries(results)[1:] == [(expected_status, budget)] * 2
    assert results.rows[0].queries <= budget
    assert results.sent == json.loads((results.folder / "summary.json").read_text())["sent"] == model.image_count
    probe_count = (
        model.image_count
        - sum(row.queries for row in results.rows)
        - 2 * len(results.rows)
        - results.metrics.broken_count
    )
    assert 0 <= probe_count <= 16


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 3}, {"batch_size": 64}, {"workers": 3}])
def test_finished_image_is_not_charged_further(run_audit, options):
    results = run_audit(logits, make_labeled_images(1, 6, LARGE_MARGIN, 3), **options)
    assert get_statuses_and_queries(results) == [("broken", 2), ("broken", 7), ("held", 20), ("broken", 4)]


def test_query_count_includes_entire_successful_step(run_audit):
    assert get_statuses_and_queries(run_audit(logits, make_labeled_images(1, 5), attack=f"{FADE}:step=5")) == [
        ("broken", 5),
        ("broken", 10),
    ]


def test_queries_are_batched_up_to_the_batch_size(run_audit):
    model = RecordingModel()
    run_audit(model, make_labeled_images(*[LARGE_MARGIN] * 8), batch_size=4)
    assert max(model.batch_sizes) == np.median(model.batch_sizes) == 4


def test_deterministic_model_is_not_sent_cached_images(run_audit):
    model = RecordingModel()
    results = run_audit(model, make_labeled_images(LARGE_MARGIN), attack="square", budget=150)
    attack_queries = [
        sent_image.tobytes()
        for sent_image in model.images
        if abs(sent_image.astype(int) - make_image(0, LARGE_MARGIN)).max() == 8
    ]
    assert results.rows[0].queries == len(attack_queries)
    assert all(query not in attack_queries[max(index - 20, 0) : index] for index, query in enumerate(attack_queries))


def test_clean_image_is_queried_once_for_all_attacks(run_audit):
    model = RecordingModel()
    run_audit(
        model, make_labeled_images(*range(LARGE_MARGIN, LARGE_MARGIN + 12)), attack=[FADE, NOISE, "square"], budget=2
    )
    assert model.image_count <= 12 * (1 + 3 * (2 + 1)) + 16


def test_common_initial_image_is_queried_once(run_audit, tmp_path):
    model, initial_image = RecordingModel(), make_image(5, 50)
    manifest = write_dataset(
        tmp_path / "set",
        {f"{index}.png": make_image(index, LARGE_MARGIN) for index in range(5)} | {"start.png": initial_image},
    )
    manifest.write_text("image,target,start\n" + "".join(f"{index}.png,5,start.png\n" for index in range(5)))
    run_audit(model, manifest, attack="py:support.models:FromStart", goal="targeted", budget=2)
    assert model.count_occurrences(initial_image) == 1


@pytest.mark.parametrize("attack", ["auto", "square"])
def test_results_are_independent_of_order_batching_and_sharding(run_audit, tmp_path, attack):
    manifest = write_dataset(tmp_path / "set", {f"in/{index}.png": make_image(index) for index in range(4)})

    def audit_manifest(image_names, **options):
        manifest.write_text("image\n" + "\n".join(image_names))
        results = run_audit(logits, manifest, attack=attack, budget=1000, **options)
        return {row.image[3:]: (row.queries, load_saved_image(results, row.file).tobytes()) for row in results.rows}

    image_names = [f"in/{index}.png" for index in range(4)]
    expected_outcomes = audit_manifest(image_names)
    assert (
        audit_manifest(image_names[::-1], batch_size=1) == audit_manifest(image_names, workers=2) == expected_outcomes
    )
    assert audit_manifest(image_names[:1]) | audit_manifest(image_names[1:]) == expected_outcomes
    assert audit_manifest([name.replace("/", "\\") for name in image_names]) == expected_outcomes
    assert audit_manifest(image_names, seed=1) != expected_outcomes


def test_attack_result_is_independent_of_other_attacks(run_audit):
    (single_attack_row,) = run_audit(logits, make_labeled_images(4), attack="square", budget=200).rows
    rows = run_audit(logits, make_labeled_images(4), attack=[NOISE, "square"], budget=200).rows
    assert [row for row in rows if row.attack == "square"] == [single_attack_row]


def test_limit_selects_stratified_sample(run_audit):
    results = run_audit(logits, make_labeled_images(*[SMALL_MARGIN] * 18), limit=6)
    assert sorted(row.label for row in results.rows) == list("012345")
