import csv
import json
from pathlib import Path

import pytest
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe.report.export import append_row, open_atomic, write_csv_and_summary
from blindprobe.store.row import RowDetail


def read_csv_rows(run_directory):
    with (run_directory / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", " =1", '=HYPERLINK("x","y")'])
def test_csv_escapes_spreadsheet_formulas(tmp_path, text):
    write_csv_and_summary(make_run(tmp_path, [make_row(text, "error", clean_label=text, stop_reason=text)]))
    (csv_row,) = read_csv_rows(tmp_path)
    assert (csv_row["image"], csv_row["clean_label"], csv_row["stop_reason"]) == (f"./{text}", f"'{text}", f"'{text}")


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ('a,b "c".png', 'a,b "c".png'),
        ("-1", "-1"),
        ("猫 é.png", "猫 é.png"),
        ("猫.png".encode().decode("ascii", "surrogateescape"), "猫.png"),  # as os.listdir decodes it in an ASCII locale
        ("caf\udce9.png", "caf\\xe9.png"),  # a Latin-1 file name, which is invalid UTF-8
        ("half\ud83d", "half\ufffd"),
    ],
)
def test_csv_and_summary_preserve_image_names(tmp_path, name, expected_name):
    write_csv_and_summary(make_run(tmp_path, [make_row(name, "held", label=name)]))
    assert read_csv_rows(tmp_path)[0]["image"] == expected_name
    assert list(json.loads((tmp_path / "summary.json").read_text("ascii"))["metrics"]["by_class"]) == [expected_name]


@pytest.mark.parametrize("text", ["\t=1", "a\x1b[2Jb", "two\r\nlines", "\x00", "\u202egnp.exe"])
def test_csv_escapes_control_characters(tmp_path, text):
    write_csv_and_summary(make_run(tmp_path, [make_row(text, "error", clean_label=text, stop_reason=text)]))
    (csv_row,) = read_csv_rows(tmp_path)
    assert csv_row["image"] == csv_row["clean_label"] == csv_row["stop_reason"] == ascii(text)[1:-1]


def test_locked_csv_falls_back_to_another_file(tmp_path, monkeypatch):
    results, original_open, original_replace = (
        make_run(tmp_path, make_rows_by_status(broken=2)),
        Path.open,
        Path.replace,
    )

    def block_csv_access(function, path_index):
        def call_unless_csv(*arguments, **options):
            if Path(arguments[path_index]).name == "results.csv":
                raise PermissionError(13, "Permission denied")
            return function(*arguments, **options)

        return call_unless_csv

    monkeypatch.setattr(Path, "open", block_csv_access(original_open, 0))
    monkeypatch.setattr(Path, "replace", block_csv_access(original_replace, 1))
    append_row(tmp_path, results.rows[0])
    write_csv_and_summary(results)
    assert (tmp_path / "results-new.csv").read_text("utf-8-sig").count("broken,") == 2
    assert (tmp_path / "summary.json").exists()


def test_append_row_matches_the_final_csv(tmp_path):
    results = make_run(tmp_path, make_rows_by_status(broken=2, error=1))
    for row in results.rows:
        append_row(tmp_path, row)
    appended_content = (tmp_path / "results.csv").read_bytes()
    write_csv_and_summary(results)
    assert (tmp_path / "results.csv").read_bytes() == appended_content


@pytest.mark.parametrize(
    ("status_counts", "expected_rate"), [({"broken": 1, "held": 3}, 0.25), ({"already_wrong": 1}, None), ({}, None)]
)
def test_summary_is_strict_json(tmp_path, status_counts, expected_rate):
    write_csv_and_summary(make_run(tmp_path, make_rows_by_status(**status_counts), fail_above=0.5))
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["format_version"], summary["sent"], summary["settings"]["budget"]) == (3, 0, 100)
    assert summary["metrics"]["success_rate"] == expected_rate


def test_summary_has_step_effective_rate_per_attack(tmp_path):
    write_csv_and_summary(make_run(tmp_path, make_rows_by_status(held=2), RowDetail(step_counts={"0": [1, 4]})))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["metrics"]["by_attack"]["square"]["step_effective_rate"] == [[0, 0.25]]


def test_open_atomic_keeps_the_old_file_on_failure(tmp_path):
    path = tmp_path / "summary.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("summary.json", "old")]


def test_to_frame_returns_all_rows(tmp_path):
    data_frame = make_run(tmp_path, make_rows_by_status(broken=2, held=1)).to_frame()
    assert data_frame.groupby("status").queries.sum().to_dict() == {"broken": 200, "held": 100}
