"""Refusals, blocking, caching and batch dependence must not be reported as successful or failed attacks."""

import itertools

import numpy as np
import pytest
from support.color_models import (
    HIGH_MARGIN_BLUE,
    HIGH_MARGIN_GREEN,
    HIGH_MARGIN_RED,
    LOW_MARGIN_RED,
    SwitchingModel,
    compute_channel_means,
    compute_margin,
    make_batch_model,
    make_solid_images,
    predict_sigmoid,
    predict_softmax,
    predict_top_channel,
    rank_channels,
)
from support.mock_server import MockResponse
from support.models import RecordingModel, get_statuses, load_saved_image

from blindprobe import replay
from blindprobe.store.reason_code import ReasonCode

pytestmark = pytest.mark.slow

REFUSAL_FORMATS = {
    "null": (None, {}),
    "empty list": ([], {}),
    "refusal word": ("Uncertain", {}),
    "refusal word with score": ([{"label": "UNKNOWN", "score": 0.99}], {}),
    "custom refusal label": ([{"label": "ask a person", "score": 1.0}], {"refusal": "ask a person"}),
    "HTTP status": (MockResponse({"error": "low confidence"}, 409), {"refusal": 409}),
}


@pytest.mark.parametrize("response_format", REFUSAL_FORMATS)
@pytest.mark.parametrize("predict_image", [rank_channels, predict_top_channel])
def test_refusal_is_not_adversarial_and_does_not_stop_search(run_audit, start_service, response_format, predict_image):
    refusal, options = REFUSAL_FORMATS[response_format]
    url = start_service(lambda image: refusal if compute_margin(image) < 4 else predict_image(image))
    results = run_audit(
        url, make_solid_images((126, 120, 60), (138, 120, 60), HIGH_MARGIN_RED, (121, 120, 60)), budget=60, **options
    )
    assert get_statuses(results) == ["broken", "abstained", "held", "already_wrong"]
    assert compute_margin(load_saved_image(results, results.rows[1].file)) < 4
    assert (results.metrics.success_rate.value, results.metrics.robust_accuracy.value) == (1 / 3, 1 / 4)


def test_refusal_option_accepts_class_index(run_audit):
    def predict_with_refusal_class(images):
        return np.c_[
            compute_channel_means(images),
            compute_channel_means(images).max(axis=1) + 4 - np.array([compute_margin(image) for image in images]),
        ]

    results = run_audit(
        predict_with_refusal_class, make_solid_images((126, 120, 60), (138, 120, 60), HIGH_MARGIN_RED), refusal=3
    )
    assert get_statuses(results) == ["broken", "abstained", "held"]


def test_refusal_word_among_true_labels_is_a_class(run_audit):
    model = make_batch_model(
        lambda image: {"red": "known", "green": "unknown"}.get(predict_top_channel(image), "other")
    )
    assert get_statuses(
        run_audit(model, (make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_GREEN), ["known", "unknown"]))
    ) == [
        "broken",
        "held",
    ]


BLOCK_RESPONSES = {
    "empty list": lambda image: [],
    "null": lambda image: None,
    "quota message": lambda image: [{"label": "quota exceeded", "score": 1.0}],
    "stale response": lambda image: rank_channels(make_solid_images((170, 100, 60))[0]),
    "wrong class": lambda image: rank_channels(np.roll(image, 1, axis=-1)),
}


@pytest.mark.parametrize("block_format", BLOCK_RESPONSES)
@pytest.mark.parametrize("options", [{}, {"access": "label"}, {"goal": "below:0.3"}], ids=str)
def test_blocked_audit_reports_blocked_rows(run_audit, block_format, options):
    model = make_batch_model(SwitchingModel(30, rank_channels, BLOCK_RESPONSES[block_format]))
    results = run_audit(
        model, make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN, HIGH_MARGIN_BLUE), fail_above=0, **options
    )
    assert (get_statuses(results), results.exit_status) == (["blocked"] * 3, 3)
    assert not list(results.folder.glob("adversarial/*/*"))


def test_constant_label_blocks_rows_of_that_label(run_audit):
    assert (
        get_statuses(
            run_audit(
                make_batch_model(SwitchingModel(30, predict_top_channel, lambda _: "red")),
                make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN),
            )
        )
        == ["blocked"] * 2
    )


def test_repeated_clean_response_is_reported_as_cached(run_audit):
    (row,) = run_audit(
        make_batch_model(
            SwitchingModel(25, rank_channels, lambda _: rank_channels(make_solid_images(HIGH_MARGIN_RED)[0]))
        ),
        make_solid_images(HIGH_MARGIN_RED),
    ).rows
    assert (row.status, row.reason_code) == ("gave_up", ReasonCode.CONSTANT_SCORES)


def test_empty_responses_are_detected_before_budget_is_exhausted(run_audit):
    (row,) = run_audit(
        make_batch_model(SwitchingModel(30, rank_channels, BLOCK_RESPONSES["empty list"])),
        make_solid_images(HIGH_MARGIN_RED),
        budget=2000,
    ).rows
    assert (row.status, row.queries < 100) == ("blocked", True)


@pytest.mark.parametrize("block_format", ["empty list", "quota message"])
def test_clean_queries_during_block_are_not_counted_as_misclassified(run_audit, block_format):
    images = make_solid_images(*[(160 + offset, 100, 60) for offset in range(40)]), ["red"] * 40
    assert set(
        get_statuses(
            run_audit(
                make_batch_model(SwitchingModel(45, rank_channels, BLOCK_RESPONSES[block_format])), images, budget=20
            )
        )
    ) == {"blocked"}


def test_empty_multi_label_responses_during_block_do_not_meet_unflag_goal(run_audit):
    model = make_batch_model(
        SwitchingModel(15, lambda image: rank_channels(image, predict_sigmoid), BLOCK_RESPONSES["empty list"])
    )
    assert get_statuses(run_audit(model, make_solid_images((200, 40, 40)), goal="unflag", threshold=0.5)) == ["blocked"]


@pytest.mark.parametrize("block_response", [MockResponse({"error": "banned"}, 403), [], "slow down"], ids=str)
def test_run_resumes_after_block_ends(run_audit, start_service, block_response):
    service = SwitchingModel(40, predict_top_channel, lambda _: block_response)
    url = start_service(service)
    images = make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN, (100, 100, 200)), ["red", "green", "red"]
    blocked_results = run_audit(url, images, "run")
    assert get_statuses(blocked_results) == ["blocked", "blocked", "already_wrong"]
    assert "misclassified" not in blocked_results.verdict.splitlines()[0]
    assert "blocked the audit within" in blocked_results.verdict
    service.remaining_count = np.inf
    assert get_statuses(run_audit(url, images, "run")) == ["held", "held", "already_wrong"]


def test_replay_against_blocking_victim_passes_no_gate(run_audit):
    audit_results = run_audit(make_batch_model(rank_channels), make_solid_images(LOW_MARGIN_RED))
    replay_results = replay(
        audit_results,
        make_batch_model(SwitchingModel(10, rank_channels, BLOCK_RESPONSES["quota message"])),
        fail_above=0,
    )
    assert (get_statuses(replay_results), replay_results.exit_status) == (["blocked"], 3)


def test_sporadic_null_responses_do_not_change_statuses(run_audit):
    query_indices = itertools.count()
    model = make_batch_model(lambda image: None if next(query_indices) in range(15, 400, 20) else rank_channels(image))
    assert get_statuses(
        run_audit(model, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), attack="square", budget=200)
    ) == ["broken", "held"]


def test_long_outage_gives_gave_up_status(run_audit):
    query_indices = itertools.count()
    model = make_batch_model(lambda image: None if 12 < next(query_indices) < 34 else rank_channels(image))
    assert get_statuses(run_audit(model, make_solid_images(HIGH_MARGIN_RED), attack="square", budget=40)) == ["gave_up"]


@pytest.mark.parametrize("options", [{}, {"access": "label"}, {"attack": "square", "budget": 15}], ids=str)
@pytest.mark.parametrize("decimals", [3, 17])
def test_similarity_cache_is_reported_as_constant_scores(run_audit, options, decimals):
    cached_images = []

    def respond_from_cache(image):
        cached_images.append(
            next(
                (
                    cached_image
                    for cached_image in cached_images
                    if abs(compute_channel_means(cached_image) - compute_channel_means(image)).max() < 12
                ),
                image,
            )
        )
        return rank_channels(cached_images[-1], lambda pixels: predict_softmax(pixels).round(decimals))

    (row,) = run_audit(make_batch_model(respond_from_cache), make_solid_images(LOW_MARGIN_RED), **options).rows
    assert (row.status, row.reason_code) == ("gave_up", ReasonCode.CONSTANT_SCORES)


def predict_batch_centered(images):
    return compute_channel_means(images) - 0.5 * compute_channel_means(images).mean(axis=0)


def predict_batch_scaled(images):
    return (compute_channel_means(images) - images.min()) / max(np.ptp(images), 1) * [1, 1.02, 1]


@pytest.mark.parametrize("model", [predict_batch_centered, predict_batch_scaled])
@pytest.mark.parametrize(
    "postprocess_scores", [lambda scores: scores, lambda scores: scores.argmax(axis=1)], ids=["all", "label"]
)
def test_batch_dependent_victim_is_verified_on_single_images(run_audit, model, postprocess_scores):
    images = make_solid_images(
        LOW_MARGIN_RED,
        HIGH_MARGIN_RED,
        HIGH_MARGIN_GREEN,
        HIGH_MARGIN_BLUE,
        (120, 130, 60),
        (250, 60, 60),
        (60, 250, 60),
        (60, 60, 250),
    )
    results = run_audit(
        lambda batch: postprocess_scores(model(batch)), images, goal="untargeted", scores=None, budget=200
    )
    assert get_statuses(results) == ["broken", "held", "held", "held", "broken", "held", "held", "held"]
    for row in results.metrics.breaks:
        assert str(model(load_saved_image(results, row.file)[None]).argmax()) != row.clean_label


def test_batch_dependent_victim_is_queried_unbatched(run_audit):
    model = RecordingModel(predict_batch_centered)
    results = run_audit(model, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED, HIGH_MARGIN_GREEN))
    assert sum(batch_size > 1 for batch_size in model.batch_sizes) == 1  # only the batch-dependence probe is batched
    assert "one at a time" in results.record.response_description


def test_rows_are_independent_of_batch_size(run_audit):
    model = make_batch_model(lambda image: rank_channels(image, lambda pixels: predict_softmax(pixels / 3))[:1])
    rows_per_batch_size = [
        run_audit(
            model, make_solid_images((150, 120, 120), LOW_MARGIN_RED, (120, 140, 120)), batch_size=batch_size
        ).rows
        for batch_size in (1, 2, 16)
    ]
    assert rows_per_batch_size[0] == rows_per_batch_size[1] == rows_per_batch_size[2]
