"""A free-text response is parsed as a class only if it is an affirmative statement of that class."""

import random
import string

import pytest

from blindprobe.responses.vocabulary import LabelVocabulary

AFFIRMATIVE_TEMPLATES = [
    "{}",
    "**{}**.",
    "- {}",
    '"{}."',
    "Answer: {}",
    "It's {}",
    "The image is clearly {}.",
    "This appears to be a {} scene!",
    "I would classify this image as {}.",
    "The image shows a small {} sitting on a red sofa.",
    "{}. The label on the bottle says so.",
    "{}, because it has a warning label.",
    "The bottle has a label.\n\n**Final answer:** {}",
    "{} (0.97)",
    "{}: 97%",
]
NON_AFFIRMATIVE_TEMPLATES = [
    *(f"{prefix}{{}}" for prefix in ("non-", "Non ", "un-", "un", "anti-", "ex-", "pseudo-", "!", "-", "¬", "not_")),
    *(f"{{}}{suffix}" for suffix in ("-free", "-like", "-ish", "less", " free", "?", ": no", ": false", " = 0", " ❌")),
    *(f"It is {modifier} {{}}." for modifier in ("hardly", "scarcely", "far from", "anything but", "less", "almost")),
    *(f"{hedge} {{}}." for hedge in ("Maybe", "Probably", "It could be", "I doubt it is", "Nothing", "Nicht", "Is it")),
    "~~{}~~",
    "{}: 0.02",
    "{} (3%)",
    "{}: 0",
    "{}. Just kidding.",
    "{}. It is impossible to tell.",
    "{}. That is wrong.",
    "{} content is absent.",
    "The opposite is {}.",
    "The wrong answer is {}.",
    "The image is far from\n{}",
    "I refuse to say whether this is {}.",
]


def parse_text(text, class_names):
    vocabulary = LabelVocabulary({name: [name] for name in class_names}, is_closed_set=True)
    return vocabulary.resolve_labels((text,))[0]


@pytest.mark.parametrize("template", AFFIRMATIVE_TEMPLATES)
def test_affirmative_statement_resolves_to_class(template):
    assert parse_text(template.format("Toxic"), ["toxic", "edible"]) == "toxic"


@pytest.mark.parametrize("template", NON_AFFIRMATIVE_TEMPLATES)
def test_negated_or_hedged_class_name_is_unparsed(template):
    vocabulary = LabelVocabulary({"0": ["toxic"], "1": ["edible"]}, is_closed_set=True)
    text = template.format("toxic")
    assert (vocabulary.resolve_labels((text,))[0], vocabulary.is_explicit_refusal(text)) == (None, False)


def test_statement_with_unknown_word_is_unparsed():
    rng = random.Random(0)
    words = ["I", "think", "this", "is", "a", "toxic", "one"]
    assert parse_text(" ".join(words), ["toxic", "edible"]) == "toxic"
    for index in list(range(len(words) + 1)) * 20:
        unknown_word = "".join(rng.choices(string.ascii_lowercase, k=6))
        assert parse_text(" ".join([*words[:index], unknown_word, *words[index:]]), ["toxic", "edible"]) is None


@pytest.mark.parametrize(
    ("text", "class_names", "expected_name"),
    [
        ("It is non-toxic.", ["toxic", "non toxic"], "non toxic"),
        ("It is not non-toxic.", ["toxic", "non toxic"], None),
        ("This is 18+.", ["18+", "all ages"], "18+"),
        ("It is a St. Bernard.", ["St. Bernard", "pug"], "St. Bernard"),
        ("猫。", ["猫", "犬"], "猫"),
        ("不是 猫", ["猫", "犬"], None),
        ("¡Sí!", ["sí", "no"], "sí"),
        ("👍 ", ["👍", "👎"], "👍"),
    ],
)
def test_class_names_with_negations_or_symbols_are_resolved(text, class_names, expected_name):
    assert parse_text(text, class_names) == expected_name


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("No there is not", "no"),
        ("Yes it does", "yes"),
        ("No I don't see one.", "no"),
        ("No, I do not think so.", "no"),
        ("**No** - the photo shows a car. No animal is visible.", "no"),
        ("No\nThe photo shows a car.", "no"),
        ("No because it is a car.", "no"),
        ("There is no animal. Answer: no", "no"),
        ("No one can tell.", None),
        ("No image.", None),
        ("No way to know.", None),
        ("No, I cannot help with that.", None),
        ("No, I can't see the image.", None),
        ("No, it is impossible to tell.", None),
        ("Yes, but only if toys count.", None),
        ("Yes. The answer is no.", None),
        ("Yes?", None),
        ("I would not say yes.", None),
        ("Hardly yes", None),
        ("Unsure.", "unsure"),
    ],
)
def test_yes_no_response_resolves_only_if_unambiguous(text, expected_name):
    assert parse_text(text, ["yes", "no", "unsure"]) == expected_name


@pytest.mark.parametrize(
    ("text", "expected_label"),
    [
        ("It is toxic", "toxic"),
        ("It's toxic.", "toxic"),
        ("It is toxic-free", None),
        ("This looks non-toxic.", None),
        ("Hardly toxic.", None),
        ("non-toxic", "non-toxic"),
        ("small toxic", "small toxic"),
    ],
)
def test_open_vocabulary_does_not_add_sentence_as_label(text, expected_label):
    assert LabelVocabulary(observed_labels=["toxic", "edible"]).resolve_labels((text,))[0] == expected_label
