"""A sweep's shared query limit and clean queries, resumption, and transfer of examples between configurations."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from support.mock_server import MockServer, serve_in_background
from support.models import (
    FADE,
    NOISE,
    RecordingModel,
    load_saved_image,
    logits,
    make_labeled_images,
    predict_named_scores,
    write_dataset,
)
from support.sweep_attacks import BoundedFade, HardLabelFade, ScoreBasedFade

import blindprobe
from blindprobe import UsageError
from blindprobe.cli.app import run_cli
from blindprobe.seeding import hash_image
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow


def test_remote_sweep_enforces_one_cap_and_resumes_under_a_higher_one(tmp_path, images, capsys):
    def handle_request(request):
        return predict_named_scores(np.asarray(Image.open(io.BytesIO(request.body)))[None])[0]

    manifest = write_dataset(tmp_path / "set", {f"{index}.png": image for index, image in enumerate(images[0][:3])})
    with serve_in_background(MockServer(handle_request)) as server:
        arguments = ["sweep", server.url, str(manifest), "--out", str(tmp_path / "sweep"), "--budget", "30", "--json"]
        for max_queries, expected_status in ((150, 3), (151, 3), (400, 3), (5000, 0)):
            assert run_cli([*arguments, "--max-queries", str(max_queries)]) == expected_status
            summary = json.loads(capsys.readouterr().out)
            assert summary["sent"] == len(server.requests) <= max_queries
            assert expected_status == 0 or f"the cap of {max_queries}" in summary["warnings"][0]
    assert len(summary["cells"]) == 6
    with (tmp_path / "sweep/sweep.csv").open() as file:
        assert [row["broken"] for row in csv.DictReader(file)] == [str(entry["broken"]) for entry in summary["cells"]]


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "service"])
def test_clean_queries_are_shared_between_configurations(sweep, images, is_remote):
    model = ToyVictim(is_remote=is_remote, batch_size=1)
    results = sweep(model, images, attack=NOISE, budget=5, eps="1/255", vary="defence=label,round,abstain")
    assert {row.status for result in results.cells for row in result.run.rows} == {"held"}
    query_counts = sorted(model.digest_counts[hash_image(image)] for image in images[0])
    clean_check_count = len(results.cells)
    assert query_counts[0] == 1 + clean_check_count  # the other images were also used as probes
    assert results.sent == model.digest_counts.total()


def test_earlier_configurations_are_reused_and_count_against_the_cap(sweep, images):
    model = ToyVictim(is_remote=True)
    first_results = sweep(model, images, "sweep", vary="defence=label")
    second_results = sweep(model, images, "sweep", vary="defence=round", max_queries=first_results.sent + 40)
    assert second_results.cells[0].run.rows == first_results.cells[0].run.rows
    assert (second_results.exit_status, second_results.sent) == (3, model.digest_counts.total())
    assert second_results.sent <= first_results.sent + 40


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "service"])
def test_repeatedly_interrupted_sweep_gives_the_same_table(sweep, images, is_remote):
    subset = images[0][3:], images[1][3:]
    uninterrupted_results = sweep(ToyVictim(is_remote=is_remote, batch_size=1), subset, budget=40)
    model = ToyVictim(is_remote=is_remote, batch_size=1)
    for max_images in range(30, uninterrupted_results.sent, 210):
        model.max_images = max_images
        interrupted_results = sweep(model, subset, "sweep", budget=40)
        assert (interrupted_results.exit_status, interrupted_results.conclusion.best) == (3, None)
    model.max_images = float("inf")
    assert sweep(model, subset, "sweep", budget=40).table == uninterrupted_results.table


def test_sweep_resumes_with_a_higher_limit_and_budget(sweep, images):
    options = {"vary": "defence=round,noise", "attack": FADE}
    sweep(logits, images, "sweep", limit=3, budget=5, **options)
    extended_results = sweep(logits, images, "sweep", budget=9, **options)
    assert [(row["images"], row["complete"]) for row in extended_results.table] == [(6, True)] * 3
    assert extended_results.table[0]["broken"] == 5


def test_transferred_examples_count_as_successes_but_not_in_query_counts(sweep, images):
    model = ToyVictim(is_remote=True)
    options = {"attack": HardLabelFade(), "budget": 12, "vary": {"eps": ["4/255", "8/255"], "defence": "label"}}
    results = sweep(model, images, "sweep", **options)
    assert [(row["broken"], row["carried"]) for row in results.table] == [(1, 1), (1, 0), (5, 5), (5, 0)]
    undefended_result = results.cells[2]
    assert (
        undefended_result.run.metrics.broken_count,
        results.table[2]["median_queries"],
        undefended_result.count_successes_within(12),
    ) == (
        0,
        None,
        0,
    )
    for example in undefended_result.transferred_examples:
        assert (
            logits(load_saved_image(undefended_result.run, example.file)[None]).argmax()
            != images[1][int(example.image)]
        )
    assert "5 of them transferred from a stricter configuration" in results.verdict

    (undefended_result.run.folder / undefended_result.transferred_examples[0].file).unlink()
    resumed_results = sweep(model, images, "sweep", **options)
    assert resumed_results.table == results.table
    assert all(
        (undefended_result.run.folder / example.file).exists() for example in undefended_result.transferred_examples
    )


def test_examples_never_transfer_to_a_stricter_configuration(sweep, images):
    results = sweep(logits, images, attack=FADE, budget=12, vary="eps=8/255,4/255")
    assert [(row["broken"], row["carried"]) for row in results.table] == [(5, 0), (1, 0)]
    assert results.conclusion.headline == "Attacks at epsilon 4/255 succeed on 1 of 6 images, and at 8/255 on 5"


def test_access_reference_is_the_unrestricted_configuration(sweep):
    results = sweep(
        logits, make_labeled_images(*[5] * 8), budget=12, attack=ScoreBasedFade(), vary="access=label,top-2,scores"
    )
    assert [row["access"] for row in results.table] == ["scores", "top-2", "label"]
    assert results.conclusion.best is results.cells[2]


def test_defense_with_highest_robust_accuracy_is_recommended(sweep):
    pixels, labels = make_labeled_images(*[6, 7] * 6)
    results = sweep(logits, (pixels, labels), budget=40, attack=ScoreBasedFade(), vary="defence=round:4,label")
    assert (
        results.conclusion.headline == "Return only the top label: 12 of 12 images stay right under attack, up from 0"
    )
    assert results.table[2]["success_rate_change"] == -1
    assert results.table[2]["success_rate_change_high"] < 0 < results.table[1]["success_rate_change_high"]


def test_defense_that_turns_successes_into_refusals_is_not_recommended(sweep):
    results = sweep(
        logits, make_labeled_images(*[7] * 8), budget=12, attack=BoundedFade(), vary="defence=label,abstain:0.9"
    )
    assert [(row["broken"], row["abstained"]) for row in results.table] == [(8, 0), (8, 0), (0, 8)]
    assert results.conclusion.best is None


def test_defense_without_effect_is_not_recommended(sweep):
    results = sweep(logits, make_labeled_images(*[5] * 8), budget=12, attack=BoundedFade(), vary="defence=label")
    assert (results.conclusion.best, results.conclusion.headline) == (
        None,
        "No tested defence gives a significant improvement",
    )


def test_targeted_configurations_use_the_same_target_labels(sweep, images):
    results = sweep(logits, images, goal="targeted", budget=20, vary=["defence=label,jpeg", "access=scores,top-2"])
    assert len({tuple(row.target for row in result.run.rows) for result in results.cells}) == 1
    assert (len(results.cells), results.exit_status) == (6, 0)


def test_different_model_is_rejected_and_the_table_is_kept(sweep, images):
    first_results = sweep(RecordingModel(), images, "sweep", vary="defence=label", attack=FADE)
    table = (first_results.folder / "sweep.csv").read_text()
    with pytest.raises(UsageError, match="other weights"):
        sweep(RecordingModel(lambda batch: 1.1 * logits(batch)), images, "sweep", vary="defence=label", attack=FADE)
    assert (first_results.folder / "sweep.csv").read_text() == table


def test_audit_run_directory_is_rejected_as_output_directory(sweep, tmp_path, images):
    blindprobe.audit(logits, images, tmp_path / "run", attack=FADE)
    with pytest.raises(UsageError, match="other files"):
        sweep(logits, images, "run")


def test_paid_service_requires_consent_for_all_configurations(sweep, images):
    model = ToyVictim(is_remote=True, is_paid=True)
    # Each of the 6 configurations may attack 6 images and 1 positive control, with 10,000 queries each.
    with pytest.raises(UsageError, match=r"\b42\d,\d\d\d\b"):
        sweep(model, images, budget=10_000)
    assert not model.digest_counts
