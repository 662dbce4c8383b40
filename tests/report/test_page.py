import base64
import io
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from jinja2 import UndefinedError
from PIL import Image
from support import tints
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe import Results
from blindprobe.cli.app import run_cli
from blindprobe.report.charts import Chart, Series, Sparkline
from blindprobe.report.export import build_summary
from blindprobe.report.gallery import MAX_EXAMPLE_COUNT
from blindprobe.report.page import get_template_environment, render_chart_svg, write_report
from blindprobe.store.row import RowDetail

pytestmark = pytest.mark.slow


def render_page(run_directory, rows, detail=None, **settings):
    return write_report(make_run(run_directory, rows, detail, **settings)).read_text("utf-8")


def decode_previews(page):
    encoded_previews = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    return [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded_preview)))) for encoded_preview in encoded_previews
    ]


@pytest.mark.parametrize(
    ("status_counts", "settings", "expected_title", "expected_step"),
    [
        ({"broken": 3, "held": 1}, {}, "succeeded on 3 of 4 images", "Evaluate defences"),
        ({"broken": 3}, {"access": "label"}, "on 3 of 3 images", "Limit each caller"),
        ({"held": 4}, {}, "failed on all 4 images", "could still be up to 49%"),
        ({"held": 4, "error": 1}, {}, "does not show that the model is robust", "Finish the audit"),
        ({"gave_up": 4}, {}, "does not show that the model is robust", "Try another attack"),
        ({"unstable": 4}, {}, "does not show that the model is robust", "Treat the model as vulnerable"),
        ({"already_wrong": 4}, {}, "No image could be tested", "Check the set-up"),
        ({}, {"image_count": 4}, "No image could be tested", "Finish the audit"),
    ],
)
def test_page_has_title_and_next_step_for_each_verdict(
    tmp_path, status_counts, settings, expected_title, expected_step
):
    page = render_page(tmp_path, make_rows_by_status(**status_counts), **settings)
    assert expected_title in page
    assert expected_step in page


@pytest.mark.parametrize("shape", [(8, 8, 3), (1, 1, 3), (2, 900, 1)])
def test_gallery_magnifies_a_float_perturbation(tmp_path, shape):
    make_run(tmp_path, [make_row(0, "broken", file="after.npy", clean_file="before.npy", distance=0.001)])
    np.save(tmp_path / "before.npy", np.full(shape, 0.25, np.float32))
    np.save(tmp_path / "after.npy", np.full(shape, 0.251, np.float32))
    clean_preview, adversarial_preview, perturbation_preview = decode_previews(
        write_report(Results.load(tmp_path)).read_text("utf-8")
    )[-3:]
    assert [round(preview.mean()) for preview in (clean_preview, adversarial_preview, perturbation_preview)] == [
        64,
        64,
        255,
    ]


@pytest.mark.parametrize(
    ("eps", "pixels", "expected_levels"), [(0.05, "8bit", "12"), (0.0156, "jpeg:90", "3"), (0.05, "float", "12.8")]
)
def test_page_shows_effective_eps_and_record_keeps_requested_eps(tmp_path, eps, pixels, expected_levels):
    results = make_run(tmp_path, make_rows_by_status(held=1), eps=eps, pixels=pixels)
    page = write_report(results).read_text("utf-8")
    assert set(re.findall(r"(?<!multiple of )([\d.]+)(?:/| of )255", page + results.verdict)) == {expected_levels}
    assert build_summary(results)["settings"]["effective_eps"] * 255 == pytest.approx(float(expected_levels), abs=0.06)
    assert results.record.threat.to_options()["--eps"] == str(eps)


def test_gallery_ignores_files_outside_the_run_directory(tmp_path):
    Image.fromarray(tints.make_tinted_image(0, 9)).save(tmp_path / "private.png")
    rows = [make_row(0, "broken", file="../private.png", clean_file=str(tmp_path / "private.png"))]
    assert decode_previews(render_page(tmp_path / "run", rows)) == []


def test_page_of_5000_images_is_below_20_megabytes(tmp_path):
    file_columns = {"file": "noise.png", "clean_file": "grey.png", "distance": 8 / 255}
    rows = [
        make_row(f"images/{index:05}.jpg", "broken", 1 + index % 100, label=f"c{index % 1000}", **file_columns)
        for index in range(5000)
    ]
    make_run(tmp_path, rows, RowDetail(losses=[(step, 30.0 - step) for step in range(30)], first_success_query=30))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)).save(tmp_path / "noise.png")
    Image.new("RGB", (512, 512), "grey").save(tmp_path / "grey.png")
    page = write_report(Results.load(tmp_path)).read_bytes()
    assert len(page) < 20e6
    assert page.count(b"<article") == MAX_EXAMPLE_COUNT
    assert page.count(b'class="sparkline"') == 5000 + MAX_EXAMPLE_COUNT


def test_sparkline_marks_first_success_and_ignores_missing_label_loss():
    detail = RowDetail(losses=[(0, 4.0), (25, 3.0), (40, 2.0), (50, -1001.0)], first_success_query=50)
    sparkline = Sparkline.from_row(make_row(0, "broken"), detail, is_minimizing=False)
    assert (sparkline.path, sparkline.first_success_x) == ("M0 0H25V50H40V100H50V100H100", 50)


def test_chart_svg_is_standalone_with_round_ticks():
    chart = Chart("Queries", "Attack success rate", [Series("a<b", [(500, 0.5)]), Series("none", [])], min_x_limit=2000)
    svg = ElementTree.fromstring(render_chart_svg(chart))
    assert [path.get("d") for path in svg.findall(".//{*}path")] == ["M0.00 100.00H25.00V50.00H100", "M0.00 100.00H100"]
    assert {"0", "500", "1,000", "1,500", "2,000", "a<b"} <= {text.text for text in svg.findall(".//{*}text")}


def test_template_raises_for_an_undefined_name():
    for source in ("{{ missing }}", "{% if chart.missing %}{% endif %}", "{{ chart['missing'] }}"):
        with pytest.raises(UndefinedError):
            get_template_environment().from_string(source).render(chart=Chart("x", "y", []))


def test_report_command_handles_an_incomplete_run(tmp_path, capsys):
    make_run(tmp_path, make_rows_by_status(broken=2), image_count=5)
    assert run_cli(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["counts"]["not_reached"] == 3
    assert "has not reached 3 attempts" in (tmp_path / "report.html").read_text("utf-8")


def test_report_command_imports_no_heavy_library(tmp_path):
    make_run(tmp_path, make_rows_by_status(broken=9))
    script = "import sys; from blindprobe.cli.app import run_cli; run_cli(['report', sys.argv[1]]); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, check=True
    ).stdout.split()
    assert b"jinja2" in module_names
    assert not {b"matplotlib", b"scipy", b"pandas", b"torch"} & set(module_names)
