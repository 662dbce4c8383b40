import unicodedata

import pytest
from support.image_formats import REFERENCE_IMAGE, save_reference_images

from blindprobe.data.loading import load_samples
from blindprobe.errors import ImageError, UsageError

CANONICAL_CSV = "image,label,target,start\nin/café 1.png,3,tabby|tiger cat,in/s.png\nin/2.png,14,dog,in/s.png\n"
CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "bom": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "no last line end": CANONICAL_CSV.rstrip(),
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "separator hint": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "header case": CANONICAL_CSV.replace("image,label", " Image , LABEL"),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CANONICAL_CSV.splitlines()),
    "empty rows": "\n" + CANONICAL_CSV.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CANONICAL_CSV.splitlines()),
    "data frame index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CANONICAL_CSV.splitlines())),
    "title": 'Image,,,\n"Exported; 3 May, 5" tall\n\n' + CANONICAL_CSV,
    "float labels": CANONICAL_CSV.replace(",3,", ",3.0,").replace(",14,", ",14.00,"),
    "exponents": CANONICAL_CSV.replace(",3,", ",3.000000000000000000e+00,").replace(",14,", ",1.40E+01,"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(";3;", ";3,0;"),
    "spaced lists": CANONICAL_CSV.replace("|", " | "),
    "no-break space": CANONICAL_CSV.replace("tiger cat", "tiger\xa0cat"),
    "windows paths": CANONICAL_CSV.replace("/", "\\"),
    "dotted paths": CANONICAL_CSV.replace("in/", "./in/"),
    "concatenated": CANONICAL_CSV.replace("in/2", "image,label,target,start\nin/2"),
}


@pytest.fixture
def load_manifest(tmp_path):
    save_reference_images(tmp_path, "in/café 1.png", "in/2.png", "in/s.png")

    def load_manifest(content, notify=print):
        (tmp_path / "set.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_samples(tmp_path / "set.csv", notify)

    return load_manifest


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_produce_same_samples(load_manifest, variant):
    first_sample, second_sample = load_manifest(CSV_VARIANTS[variant])
    assert (first_sample.seed_key, first_sample.true_labels, first_sample.target_labels) == (
        "in/café 1.png",
        ("3",),
        ("tabby", "tiger cat"),
    )
    assert (second_sample.seed_key, second_sample.true_labels, second_sample.target_labels) == (
        "in/2.png",
        ("14",),
        ("dog",),
    )
    assert first_sample.initial_source.name == second_sample.initial_source.name
    assert first_sample.source.read().size == first_sample.initial_source.read().size == REFERENCE_IMAGE.size


def test_sample_name_equals_image_cell(load_manifest):
    assert load_manifest("image\nin\\2.png")[0].name == "in\\2.png"


def test_empty_and_omitted_cells_are_accepted(load_manifest):
    samples = load_manifest("image,label,start\nin/2.png,,\nin/s.png")
    assert [(sample.true_labels, sample.initial_source) for sample in samples] == [((), None)] * 2


def test_file_names_match_in_any_unicode_normal_form(load_manifest):
    assert load_manifest(unicodedata.normalize("NFD", CANONICAL_CSV))[0].source.read().size == REFERENCE_IMAGE.size


def test_no_break_space_in_file_name_matches_space(load_manifest):
    assert load_manifest(CANONICAL_CSV.replace("é 1", "é\xa01"))[0].source.read().size == REFERENCE_IMAGE.size


def test_missing_file_fails_individually(load_manifest):
    existing_sample, missing_sample = load_manifest("image\nin/2.png\ngone.png")
    assert existing_sample.source.read().size == REFERENCE_IMAGE.size
    with pytest.raises(ImageError, match="no such file"):
        missing_sample.source.read()


def test_unused_columns_are_reported(load_manifest):
    notices = []
    load_manifest("image,label,Author\nin/2.png,1,me", notices.append)
    assert notices == ["Columns of set.csv that are not used: author."]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "needs a header"),
        ("which,label\nsecond,3", "needs a header"),
        ("image,label\n", "no images"),
        ("image,lable\nin/2.png,3", "--label-column 'lable'"),
        ("image,label,TargetClass\nin/2.png,3,4", "none named target"),
        ("image,label,label\nin/2.png,3,4", "more than one column"),
        ("image,label\nin/2.png,tench, Tinca tinca", "line 2: expected at most 2 cells"),
        ("image,label\nin/2.png,3\n\n,4", "line 4: the image cell is empty"),
        ("image,label\nin/2.png,3\n./in/2.png,4", "line 3.*line 2 too"),
        ('image,label\nin/2.png,"cat\nin/s.png,dog\n', "line 2: a quotation mark"),
        ("image\nC:\\Users\\me\\2.png", "relative to the CSV"),
        (CANONICAL_CSV.encode("utf-16"), "save it as UTF-8"),
        (CANONICAL_CSV.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_ambiguous_manifest_raises_specific_error(load_manifest, content, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_manifest(content)


def test_oversized_manifest_is_rejected(tmp_path):
    with (tmp_path / "set.csv").open("wb") as file:
        file.truncate(256_000_001)
    with pytest.raises(UsageError, match="limit is 256,000,000"):
        load_samples(tmp_path / "set.csv")
