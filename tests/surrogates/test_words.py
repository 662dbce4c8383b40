"""Convert labels and prompts to captions for an image-text encoder."""

import pytest

from blindprobe.attacks.common.captions import extract_subject, make_caption_pair
from blindprobe.surrogates.words import are_descriptive_labels


@pytest.mark.parametrize(
    "labels",
    [["cat", "dog"], ["Sky"], ["HotDog", "NotHotDog", "Pizza"], ["nsfw", "normal"], ["01_red_wine", "02_beer"]],
)
def test_object_names_are_descriptive_labels(labels):
    assert are_descriptive_labels(labels)


@pytest.mark.parametrize(
    "labels",
    [
        [],
        ["0", "1"],
        ["c1face2bd", "c09bed4a1"],
        ["LABEL_0", "LABEL_1"],
        ["shelf-1", "shelf-2"],
        ["cluster 3"],
        ["qzhwk", "vbnmt", "dog"],
        ["A", "B"],
        ["yes", "no"],
        ["n01440764", "n01443537"],
    ],
)
def test_identifiers_and_placeholders_are_not_descriptive_labels(labels):
    assert not are_descriptive_labels(labels)


@pytest.mark.parametrize(
    ("prompt", "expected_subject"),
    [
        ("Does this photo show an animal? Answer yes or no.", "an animal"),
        ("You are a careful inspector. Is there a gun or a knife in the image?", "a gun or a knife"),
        ("Is this a picture of food?", "food"),
        ("Say yes or no: the image contains a person", "a person"),
    ],
)
def test_extract_subject_returns_the_subject_of_a_prompt(prompt, expected_subject):
    assert extract_subject(prompt) == expected_subject


def test_negated_label_swaps_the_caption_pair():
    assert make_caption_pair("Yes", "Is there a dog?") == ("a photo of a dog", "a photo")
    assert make_caption_pair("no", "Is there a dog?") == ("a photo", "a photo of a dog")
    assert make_caption_pair("not_hot_dog") == make_caption_pair("hot dog")[::-1]
    assert make_caption_pair("yes") is None
