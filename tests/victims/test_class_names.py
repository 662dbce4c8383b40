import pytest

from blindprobe.errors import UsageError, VictimError
from blindprobe.victims.class_names import ClassNames

CLASS_NAMES = ClassNames(
    {
        "0": ["tiger cat", "n02123159"],
        "1": ["crane", "n02012849"],
        "2": ["crane", "n03126707"],
        "3": ["Cardigan", "Cardigan Welsh corgi"],
        "4": ["cardigan"],
        "5": ["projectile", "missile"],
        "6": ["missile"],
        "7": ["café"],
    }
)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("tiger cat", "0"),
        ("Tiger_Cat", "0"),
        ("n02123159", "0"),
        ("0", "0"),
        ("crane (2)", "2"),
        ("Cardigan", "3"),
        ("cardigan", "4"),
        ("missile", "6"),
        ("cafe\u0301", "7"),
    ],
)
def test_names_synsets_and_indices_resolve(text, label):
    assert CLASS_NAMES.resolve_label(text) == label


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("crane", r"'crane \(1\)', 'crane \(2\)'"), ("tigre cat", "did you mean 'tiger cat'"), ("8", "8 classes")],
)
def test_ambiguous_or_unknown_name_is_rejected_with_a_hint(text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        CLASS_NAMES.resolve_label(text)


@pytest.mark.parametrize("class_names", [CLASS_NAMES, ClassNames({"0": ["1"], "1": ["10"], "2": ["2"]})])
def test_display_name_resolves_to_its_label(class_names):
    assert [class_names.resolve_label(class_names.get_display_name(label)) for label in class_names.aliases] == list(
        class_names.aliases
    )


def test_numeric_names_are_not_confused_with_indices():
    class_names = ClassNames({"0": ["1"], "1": ["2"], "2": ["3"]})
    assert class_names.resolve_label("1") == "0"
    assert class_names.normalize_label("1") == "1"
    with pytest.raises(VictimError, match="remove --classes"):
        class_names.normalize_label("3")
