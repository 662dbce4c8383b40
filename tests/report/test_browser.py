import hashlib
import re
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pytest
from PIL import Image
from support import tints
from support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, extract_pdf_text, launch_chromium, read_table_rows
from support.synthetic_runs import make_row, make_rows_by_status, make_run

import blindprobe
from blindprobe.report.page import write_report
from blindprobe.store.row import RowDetail

pytestmark = pytest.mark.browser

MARKUP_INJECTION = '<img src=x onerror="document.title=1"><script>alert(1)'
UNTARGETED_ROBUSTNESS_TEXT = "still correctly classified"  # shown only for --goal untargeted
FORMULA_INJECTION = "=cmd|' C calc'!A0" + "_long" * 20


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium_browser:
        yield chromium_browser


@pytest.fixture(scope="module")
def browser_page(browser):
    return browser.new_page(viewport=DESKTOP_VIEWPORT)


@pytest.fixture
def open_report(browser_page):
    def open_report(results):
        browser_page.emulate_media(color_scheme="light")
        browser_page.goto(write_report(results).as_uri())
        return browser_page

    return open_report


def make_red_images(*margins):
    return np.stack([tints.make_tinted_image(0, margin, seed=seed) for seed, margin in enumerate(margins)])


def read_column(page, section, column_index=0):
    return [cells[column_index] for cells in read_table_rows(page, section)]


def read_tiles(page):
    return {
        card.locator("dt").inner_text(): card.locator("dd").inner_text() for card in page.locator(".tiles .card").all()
    }


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """Return the report path of an audit whose file names and labels contain markup and formulas."""
    image_directory = tmp_path_factory.mktemp("images")
    for channel, name in enumerate((MARKUP_INJECTION, FORMULA_INJECTION, "猫 é")):
        Image.fromarray(tints.make_tinted_image(channel, tints.SMALL_MARGIN)).save(image_directory / f"{name}.png")

    def predict_scores(images):
        return [
            dict(zip((MARKUP_INJECTION, FORMULA_INJECTION, "{{ 7 * 7 }}"), response.values(), strict=True))
            for response in tints.model(images)
        ]

    options = {"attack": ["square", "ppba"], "access": "scores", "budget": 150, "price": 1.5}
    return (
        blindprobe.audit(predict_scores, image_directory, tmp_path_factory.mktemp("run"), **options).folder
        / "report.html"
    )


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_report_loads_offline_and_escapes_user_text(browser, report_path, viewport):
    page = browser.new_page(viewport=viewport)
    browser_events, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: browser_events.append(str(message)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report_path.as_uri())

    assert browser_events == []
    assert requests == [report_path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 3 * 3)
    assert page.inner_text("h1") == "An outside attack on this model succeeded on 3 of 3 images"
    next_steps_box = page.locator(".next").bounding_box()
    assert next_steps_box["y"] + next_steps_box["height"] <= viewport["height"]

    assert page.locator("script").count() == 0
    for text in (f"{MARKUP_INJECTION}.png", f"{FORMULA_INJECTION}.png", "猫 é.png"):
        assert text in page.inner_text("#images")
    assert {MARKUP_INJECTION, FORMULA_INJECTION, "{{ 7 * 7 }}"} == set(page.locator("#classes .name").all_inner_texts())


@pytest.mark.parametrize("status", ["held", "error"])
def test_attack_cost_is_visible_without_scrolling_on_a_small_phone(browser, tmp_path, status):
    settings = {"price": 1.5, "currency": "EUR", "victim": "https://vision.example/v1/" + "models/" * 12}
    results = make_run(tmp_path, make_rows_by_status(broken=9, **{status: 4}), fail_above=0.1, **settings)
    page = browser.new_page(viewport={"width": 390, "height": 720})
    page.goto(write_report(results).as_uri())
    for name in ("Median queries", "Median attack cost"):
        bounding_box = page.locator(".tiles .card", has_text=name).bounding_box()
        assert bounding_box["y"] + bounding_box["height"] <= 720


def test_misclassified_row_shows_its_true_label(open_report, tmp_path):
    page = open_report(make_run(tmp_path, [make_row("a", "already_wrong", label="ant|bee", clean_label="cat")]))
    assert read_column(page, "#images", 5) == ["cat true label: ant, bee"]
    assert "true label: ant, bee" in read_column(page, "#skipped", 2)[0]


def test_pending_row_shows_its_reason_code_and_no_error(open_report, tmp_path):
    pending_row = make_row("a", "pending", reason_code="verification_pending", stop_reason="verification is pending")
    page = open_report(make_run(tmp_path, [pending_row, make_row("b", "held")]))
    assert read_table_rows(page, "#skipped") == [
        ["a", "pending", "verification is pending verification_pending", "square"]
    ]
    assert page.inner_text(".legend").split("\n") == ["1 robust within the budget", "1 pending"]
    assert "error" not in page.inner_text("body")


def test_mean_queries_exclude_error_rows(open_report, tmp_path):
    page = open_report(
        make_run(tmp_path, [make_row("a", "broken", 10), make_row("b", "held"), *make_rows_by_status(error=6)])
    )
    assert "1 of 2 decided images" in page.inner_text("h1")
    assert read_column(page, "#attacks", 6) == ["55 decided only"]


def test_printed_page_has_every_row_and_column(open_report, tmp_path):
    name = "a_very_long_name_" * 4
    rows = [
        make_row(
            f"{name}{index}.png", "held", attack="square:p=0.05", label=f"{name}class{index}", target=f"{name}target"
        )
        for index in range(45)
    ]
    for index, row in enumerate(rows):
        row.clean_label, row.final_label = row.label, f"{name}after{index}"
    page = open_report(
        make_run(tmp_path, rows, RowDetail(target_labels=[f"{name}target"], losses=[(0, 1), (9, 0)]), goal="targeted")
    )
    text = extract_pdf_text(page)
    for index in range(45):
        assert f"{name}{index}.png" in text and f"{name}after{index}" in text
    assert text.count(f"{name}target") == 45
    assert "Progress" in text and "Area" in text and "RobustaccuracyCleanaccuracy" in text

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1000})  # printable width of an A4 page, in CSS pixels
    table_right_edges = page.locator("table").evaluate_all(
        "tables => tables.map(table => table.getBoundingClientRect().right)"
    )
    page.emulate_media(media="null")
    page.set_viewport_size(DESKTOP_VIEWPORT)
    assert max(table_right_edges) <= 703


def test_rows_and_classes_are_sorted_by_robustness(open_report, tmp_path):
    file_columns = {"file": "after.png", "clean_file": "before.png", "distance": 0.01}
    rows = [
        make_row("a", "already_wrong", label="ant", clean_label="bee"),
        make_row("b", "held", label="bee", clean_label="bee"),
        make_row("c", "broken", 90, label="cat", clean_label="cat", **file_columns),
        make_row("d", "broken", 3, label="dog", clean_label="dog", **file_columns),
        make_row("e", "broken", 20, label="bee", clean_label="bee", **file_columns),
    ]
    make_run(tmp_path, rows)
    for name in ("before.png", "after.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    page = open_report(blindprobe.Results.load(tmp_path))
    assert read_column(page, "#classes") == ["dog", "cat", "bee", "ant"]
    assert [name[0] for name in read_column(page, "#images")] == list("decba")
    assert page.locator("#gallery h3").all_inner_texts() == list("dec")


def test_each_adversarial_example_has_a_link_and_a_hash(open_report, tmp_path):
    results = blindprobe.audit(
        tints.model, make_red_images(*[tints.SMALL_MARGIN] * 14), tmp_path / "a run #1", attack="square"
    )
    page = open_report(results)
    for section in ("#images", "#files"):
        links = page.locator(f"{section} td a").evaluate_all("links => links.map(link => link.href)")
        paths = {Path(url2pathname(urlparse(link).path)) for link in links}
        assert paths == {results.folder / row.file for row in results.rows} and len(paths) == 14
    for cell in read_column(page, "#files", 2):
        file, digest = cell.split()
        assert hashlib.sha256((results.folder / file).read_bytes()).hexdigest() == digest
    assert all(re.fullmatch(r"(green|blue) score 0\.\d+", cell) for cell in read_column(page, "#files", 1))


def test_class_without_a_decided_image_has_no_rate(open_report, tmp_path):
    rows = [
        make_row("a", "broken", label="ant", clean_label="ant"),
        make_row("b", "error", label="bee"),
        make_row("c", "already_wrong", label="cat", clean_label="ant"),
        make_row("d", "not_applicable", label="dog", clean_label="dog"),
        make_row("e", "blocked", label="eel", clean_label="eel"),
    ]
    class_sizes = dict.fromkeys(("ant", "bee", "cat", "dog", "eel", "fox"), 1)
    page = open_report(make_run(tmp_path, rows, image_count=6, class_sizes=class_sizes))
    assert {cells[0]: cells[2] for cells in read_table_rows(page, "#classes")} == {
        "ant": "100% 20.7% to 100%",
        "bee": "undecided",
        "cat": "not attacked: misclassified",
        "dog": "not attacked: goal not applicable",
        "eel": "undecided",
        "fox": "not reached",
    }


@pytest.mark.parametrize(("error_count", "planned_count"), [(5, 10), (0, 10)], ids=["errors", "incomplete"])
def test_rate_with_undecided_images_is_a_range(open_report, tmp_path, error_count, planned_count):
    page = open_report(
        make_run(tmp_path, make_rows_by_status(broken=2, held=3, error=error_count), image_count=planned_count)
    )
    assert read_tiles(page)["Attack success rate"].startswith("20% to 70%")
    assert read_tiles(page)["Robust accuracy"].startswith("30% to 80%")
    assert read_column(page, "#attacks", 3) == ["20% to 70% 5 inconclusive"]


def test_targeted_run_shows_target_class_and_changed_predictions(open_report, tmp_path):
    def predict_scores(images):
        """Return scores in which the logit of green always exceeds that of the target class, blue, by 2."""
        blue_shift = images[..., 2].mean(axis=(1, 2)) - images[..., 0].mean(axis=(1, 2)) + tints.SMALL_MARGIN
        logits = np.column_stack([np.full(len(images), 2.0), blue_shift, *[blue_shift - 1] * 5, blue_shift - 2])
        return [dict(zip(["red", "green", *"vwxyz", "blue"], scores, strict=True)) for scores in _apply_softmax(logits)]

    options = {"goal": "targeted", "target": "blue", "attack": "square", "access": "scores", "budget": 60}
    page = open_report(
        blindprobe.audit(predict_scores, make_red_images(tints.SMALL_MARGIN, tints.SMALL_MARGIN), tmp_path, **options)
    )
    assert UNTARGETED_ROBUSTNESS_TEXT not in page.inner_text("body")
    assert "In 2 of the 2 failed attacks, the prediction changed" in page.inner_text(".lead")
    for cells in read_table_rows(page, "#images"):
        assert cells[1] == "held but the prediction changed" and cells[6].startswith("green score")
        # The score of the target class is shown even though its rank is 8.
        clean_score, final_score = re.fullmatch(r"blue <?([\d.]+) → ([\d.]+)", cells[7]).groups()
        assert float(clean_score) < float(final_score)


def _apply_softmax(logits):
    return (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).tolist()


def test_below_goal_shows_goal_label_scores(open_report, tmp_path):
    page = open_report(
        blindprobe.audit(
            tints.model, make_red_images(tints.SMALL_MARGIN, tints.LARGE_MARGIN), tmp_path, goal="below:0.3", budget=80
        )
    )
    assert UNTARGETED_ROBUSTNESS_TEXT not in page.inner_text("body")
    scores = [re.fullmatch(r"red ([\d.]+) → ([\d.]+)", cell).groups() for cell in read_column(page, "#images", 7)]
    assert [(float(clean_score) < 0.3, float(final_score) < 0.3) for clean_score, final_score in scores] == [
        (False, True),
        (False, False),
    ]


def test_unflag_goal_is_described_as_a_content_filter(open_report, tmp_path):
    def predict_scores(images):
        red_margins = images[..., 0].mean(axis=(1, 2)) - images[..., 1].mean(axis=(1, 2))
        return [{"gore": 1 / (1 + np.exp(-red_margin / 8)), "spam": 0.1} for red_margin in red_margins]

    options = {"goal": "unflag", "threshold": 0.5, "budget": 80}
    page = open_report(
        blindprobe.audit(
            predict_scores, make_red_images(tints.SMALL_MARGIN, tints.LARGE_MARGIN, -20), tmp_path, **options
        )
    )
    vulnerable_row, robust_row, not_applicable_row = read_table_rows(page, "#images")
    assert (vulnerable_row[1], vulnerable_row[6], robust_row[1], not_applicable_row[1]) == (
        "broken",
        "no label",
        "held",
        "not applicable",
    )
    assert "still flagged under attack" in read_tiles(page)["Robust accuracy"]
    assert page.inner_text(".legend").split("\n") == [
        "1 attacked successfully",
        "1 robust within the budget",
        "1 not applicable",
    ]


def test_refusal_is_shown_as_abstained(open_report, tmp_path):
    def predict_scores(images):
        """Refuse low-confidence images. Another class can exceed 0.9 in the positive control, but not within eps."""
        return [
            response if response["red"] > 0.4 or max(response.values()) > 0.9 else None
            for response in tints.model(images)
        ]

    page = open_report(blindprobe.audit(predict_scores, make_red_images(10, tints.LARGE_MARGIN), tmp_path, budget=80))
    assert "could be forced to refuse 1 of 2 images" in page.inner_text("h1")
    assert [(cells[1], cells[6].split()[0]) for cells in read_table_rows(page, "#images")] == [
        ("abstained", "refused"),
        ("held", "red"),
    ]
    assert read_column(page, "#files", 1) == ["refused"]
    assert "Forced to refuse" in page.inner_text("#gallery")


def test_eps_min_run_shows_distances(open_report, tmp_path):
    results = blindprobe.audit(
        tints.model, (make_red_images(3, 21, 41), ["red"] * 3), tmp_path, eps="min", budget=300, price=2
    )
    page = open_report(results)
    min_distance_text, median_distance_text, _ = (f"{round(255 * row.distance)}/255" for row in results.rows)
    assert read_tiles(page)["Smallest perturbation"].startswith(min_distance_text)
    assert read_tiles(page)["Median perturbation"].startswith(median_distance_text)
    assert "Median attack cost" not in read_tiles(page) and results.metrics.cost_of_break is None
    assert (
        read_table_rows(page, "#attacks")[0][3:]
        == read_table_rows(page, "#classes")[0][3:5]
        == [min_distance_text, median_distance_text]
    )
    assert read_table_rows(page, "#convergence")[-1] == ["300", "3", median_distance_text, "0.60"]


def test_capped_run_suggests_a_higher_cap(open_report, tmp_path):
    command = ["blindprobe", "audit", "model.onnx", "images", "--out", "run", "--max-queries", "300"]
    settings = {"command": command, "max_queries": 300, "has_reached_cap": True, "stopped": "the cap", "image_count": 9}
    page = open_report(make_run(tmp_path, make_rows_by_status(held=2), **settings))
    (suggested_command,) = page.locator(".command").all_inner_texts()
    assert int(suggested_command.split("--max-queries ")[1]) > 700
    assert "same command resumes" not in page.inner_text("body")


def test_page_shows_attack_spec_and_currency(open_report, tmp_path):
    attacks = ["square:p=0.1", "square:p=0.5"]
    rows = [make_row("a", "broken", 1, attack=attack, method="square") for attack in attacks]
    page = open_report(make_run(tmp_path, rows, price=0.025, currency="EUR"))
    assert read_column(page, "#images", 2) == attacks
    assert read_tiles(page)["Median attack cost"].split()[:2] == ["0.000025", "EUR,"]


def test_queries_axis_is_logarithmic(open_report, tmp_path):
    page = open_report(
        make_run(tmp_path, [make_row(query_count, "broken", query_count) for query_count in (10, 100)], budget=10_000)
    )
    assert page.locator("#curves .line").first.get_attribute("d") == "M0.00 100.00H25.00V50.00H50.00V0.00H100"


def compute_luminance(color):
    channel_values = np.array(re.findall(r"[\d.]+", color)[:3], float) / 255
    return np.where(channel_values <= 0.04045, channel_values / 12.92, ((channel_values + 0.055) / 1.055) ** 2.4) @ (
        0.2126,
        0.7152,
        0.0722,
    )


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_chart_lines_have_distinct_dashes_and_sufficient_contrast(open_report, tmp_path, color_scheme):
    page = open_report(
        make_run(tmp_path, [make_row("a", "broken", 5 + index, attack=f"attack{index}") for index in range(7)])
    )
    page.emulate_media(color_scheme=color_scheme)
    chart = page.locator("#curves .card").first
    background_luminance = compute_luminance(chart.evaluate("card => getComputedStyle(card).backgroundColor"))
    styles = chart.locator(".line").evaluate_all(
        "lines => lines.map(getComputedStyle).map(style => [style.stroke, style.strokeDasharray, style.opacity])"
    )
    assert len({dashes for _, dashes, _ in styles}) == 8
    for color, _, opacity in styles:
        min_luminance, max_luminance = sorted((background_luminance, compute_luminance(color)))
        assert (
            opacity == "1" and (max_luminance + 0.05) / (min_luminance + 0.05) >= 3
        )  # the WCAG minimum contrast ratio for graphics


def test_page_lists_run_metadata_and_tested_techniques(open_report, tmp_path):
    results = blindprobe.audit(tints.model, make_red_images(4, 5, 6), tmp_path, limit=2, access="label", budget=50)
    text = open_report(results).inner_text("main")
    for expected_text in (results.record.end_time[:10], f"numpy {np.__version__}", "a seeded sample of 2 of the 3"):
        assert expected_text in text
    for name in ("AML.T0015", "AML.T0043.001", "NISTAML.025", "decision-based", "no compliance", "patches", "resizing"):
        assert name in text
    assert "White-Box" not in text and "Transfer" not in text


def test_label_hidden_by_access_is_not_a_changed_prediction(open_report, tmp_path):
    def predict_scores(images):
        """Predict spam only for nearly black images, so that the positive control succeeds."""
        return [
            {"gore": 0.9, "violence": 0.6 + image.mean() / 1000, "spam": 0.99 if image.mean() < 20 else 0.1}
            for image in images
        ]

    results = blindprobe.audit(predict_scores, make_red_images(4), tmp_path, threshold=0.5, access="label", budget=30)
    assert read_column(open_report(results), "#images", 1) == ["held"]
    assert "prediction changed" not in results.verdict


def test_white_box_example_is_marked_as_white_box(open_report, tmp_path):
    detail = RowDetail(is_white_box_success=True, white_box_label="dog", white_box_scores=[("dog", 0.75)])
    file_columns = {"ceiling_file": "after.png", "clean_file": "before.png"}
    make_run(
        tmp_path,
        [make_row("a", "held", clean_label="cat", final_label="cat", **file_columns)],
        detail,
        white_box_skip_reason="",
    )
    for name in file_columns.values():
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    page = open_report(blindprobe.Results.load(tmp_path))
    assert read_column(page, "#images", 1) == ["held white-box attack succeeded"]
    assert read_column(page, "#files", 1) == ["dog score 0.75"]
    assert "Adversarial example (white-box)" in page.inner_text(".featured")
    assert "AML.T0043.000" in page.inner_text("#techniques")
