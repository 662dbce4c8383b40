import pytest

from blindprobe.data.class_list import read_class_list
from blindprobe.errors import UsageError
from blindprobe.options.model import ModelOptions


@pytest.fixture
def read_classes(tmp_path):
    def read_classes(text, name="classes.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return read_class_list(tmp_path / name)

    return read_classes


@pytest.mark.parametrize(
    "text",
    [
        "cat\nhot dog\nbird\n",
        "\ufeffcat \r\n\r\nhot dog\r\n bird",
        "# my classes\ncat\nhot dog\nbird",
        "Class name\ncat\nhot dog\nbird",
        "Our animals:\n\ncat\nhot dog\nbird",
        '"cat",\n"hot dog",\n"bird"',
        "cat;;\nhot dog;;\n;;\nbird;;",
        "cat, hot dog, bird",
        "0 cat\n1 hot dog\n2 bird",
        "0: cat\n1: 'hot dog',\n2:bird",
        "My classes\n0. cat\n1. hot dog\n2. bird",
        "0,cat\n1,hot dog\n2,bird",
        "2\tbird\n0\tcat\n1\thot dog",
        "name;index\ncat;0\nhot dog;1.0\nbird;2",
        "Our classes,\n,\nID,Name\n0,cat\n,\n1,hot dog\n2,bird",
        ",0\n0,cat\n1,hot dog\n2,bird",
        "images,index,name\n50,0,cat\n20,1,hot dog\n70,2,bird",
        "id,remark,name\n0,new,cat\n1,old,hot dog\n2,new,bird",
        "bird 2\ncat 0\nhot dog 1",
        "name index\nhot dog 1\nbird 2\ncat 0",
        "cat: 0\nbird: 2\n'hot dog': 1",
        ",name,index\n0,bird,2\n1,cat,0\n2,hot dog,1",
        "id,index,name\n1,2,bird\n2,0,cat\n3,1,hot dog",
        "['cat', 'hot dog', 'bird']",
        "{0: 'cat',\n 1: 'hot dog',\n 2: 'bird'}",
    ],
)
def test_class_list_parses_text_formats(read_classes, text):
    assert list(read_classes(text).items()) == [("0", ["cat"]), ("1", ["hot dog"]), ("2", ["bird"])]


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff["cat", "dog"]',
        '{"1": "dog", "0": "cat"}',
        '{"dog": 1, "cat": 0}',
        '{"dog": "1", "cat": "0"}',
        '{"id2label": {"0": "cat", "1": "dog"}, "pretrained": true}',
    ],
)
def test_class_list_parses_json_formats(read_classes, text):
    assert list(read_classes(text, "classes.json").items()) == [("0", ["cat"]), ("1", ["dog"])]


@pytest.mark.parametrize(
    "text",
    [
        "n01440764 tench, Tinca tinca\nn01443537 goldfish",
        "n01440764\ttench, Tinca tinca\nn01443537\tgoldfish",
        'n01440764,"tench, Tinca tinca"\nn01443537,goldfish',
        '{"0": ["n01440764", "tench, Tinca tinca"], "1": ["n01443537", "goldfish"]}',
    ],
)
def test_synset_list_expands_aliases_with_display_name_first(read_classes, text):
    assert read_classes(text) == {
        "0": ["tench, Tinca tinca", "tench", "Tinca tinca", "n01440764"],
        "1": ["goldfish", "n01443537"],
    }


@pytest.mark.parametrize(
    "names",
    [
        ["20 km/h", "30 km/h", "50 km/h"],
        ["7", "3", "5"],
        ["10 speed bike", "car", "bus"],
        ["0 dents", "1 dent", "2 dents"],
        ["1 star", "2 stars"],
        ["0 upright", "45 tilted", "270 on its side"],
        ["grade 2", "grade 0", "grade 1"],
        ["Boeing 737", "Airbus 320"],
        ["0 mm crack", "1 mm crack", "0 mm dent", "1 mm dent"],
    ],
)
def test_numbers_in_names_are_not_indices(read_classes, names):
    assert read_classes("\n".join(names)) == {str(index): [name] for index, name in enumerate(names)}


def test_mapping_accepts_numeric_names_and_text_labels(read_classes):
    assert read_classes('{"10": 0, "20": 1}') == {"0": ["10"], "1": ["20"]}
    assert read_classes('{"/m/01yrx": "Cat"}') == {"/m/01yrx": ["Cat"]}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("\n", "no class names"),
        ("1 cat\n2 dog", "numbered from 1"),
        ("1,cat\n2,dog", "numbered from 1"),
        ("name,index\n,2\ncat,0\ndog,1", "'2'"),
        ("cat 1\ndog 2", "numbered from 1"),
        ("index,name\n1,0\n2,1", "numbered from 1"),
        ("1,0\n2,1\n0,2", "add a header"),
        ("cat 0\ndog 2", "none has the index 1"),
        ("0,cat\n2,dog", "none has the index 1"),
        ("0,cat\n0,dog", "none has the index 1"),
        ("0,cat\n1,\n2,dog", "'1'"),
        ("0,cat\n1,dog\nTotal,two", "Total"),
        ("0 cat\n1 dog\nbird", "bird"),
        ('["cat", ', "not a list or a mapping"),
        ('{"0": "cat", "remark": "new"}', "got 'remark'"),
        ('{"cat": None}', "expected a name"),
    ],
)
def test_ambiguous_class_list_raises_specific_error(read_classes, text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        read_classes(text)


def test_missing_file_error_includes_path(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.txt"):
        read_class_list(tmp_path / "gone.txt")


@pytest.mark.parametrize(
    "text",
    [
        "Name;Index\n1;0\n2;1\n0;2",
        "class_id,label\n2,0\n0,1\n1,2",
        "label,class_id\n0,2\n1,0\n2,1",
        "name index\n0 2\n1 0\n2 1",
    ],
)
def test_header_identifies_index_column(read_classes, text):
    assert read_classes(text) == {"0": ["1"], "1": ["2"], "2": ["0"]}


def test_class_directories_follow_torchvision_order(tmp_path):
    for name in ("b", "10", "9", "C", ".cache"):
        (tmp_path / name).mkdir()
    assert read_class_list(tmp_path) == {"0": ["10"], "1": ["9"], "2": ["C"], "3": ["b"]}


@pytest.mark.parametrize("value", ["1 cat, a/b", ["1 cat", "a/b"], ("1 cat", "a/b"), {"a/b": 1, "1 cat": 0}])
def test_classes_option_accepts_inline_names(value):
    assert read_class_list(ModelOptions.from_python({"classes": value}).classes) == {"0": ["1 cat"], "1": ["a/b"]}


def test_listed_name_can_contain_comma():
    classes = read_class_list(ModelOptions.from_python({"classes": ["1,000", "b"]}).classes)
    assert classes == {"0": ["1,000"], "1": ["b"]}
