"""Builds text captions for the victim's labels, for surrogates that have a text encoder."""

import re
from typing import NamedTuple

_NEUTRAL_CAPTION = "a photo"
_BOOLEAN_LABELS = {"yes": True, "true": True, "no": False, "false": False}
_NEGATION_PATTERN = re.compile(r"(no|non|not|without)[ -]+(.+)")
_SENTENCE_PATTERN = re.compile(r"[^.?!\n]+[.?!]?")
# Words of a prompt that only refer to the image or specify the answer format.
_STOP_WORDS = re.compile(
    r"\b(yes|no|true|false|answer|reply|respond|say|tell me|whether|if|please|only|one word"
    r"|does|do|is|are|can|you|see|there|it|any|(in |on |of )?(this|the|that|an?) (photo(graph)?|image|picture)( of)?"
    r"|this|shows?|contains?|depicts?|includes?|visible|shown|present)\b"
)
_DANGLING_CONNECTIVES = re.compile(r"^((or|with) )+|( (or|with))+$")


class CaptionPair(NamedTuple):
    """Two captions: images with the label match `positive` better than `negative`."""

    positive: str
    negative: str


def make_caption_pair(name: str, question: str = "") -> CaptionPair | None:
    """Return the captions for the label `name`, or None if it has no textual meaning.

    The labels yes and no take their subject from `question`.
    """
    subject, is_present = name.replace("_", " ").lower().strip(), True
    if subject in _BOOLEAN_LABELS:
        subject, is_present = extract_subject(question), _BOOLEAN_LABELS[subject]
    elif negation_match := _NEGATION_PATTERN.fullmatch(
        subject
    ):  # text encoders ignore negation, so the captions are swapped instead
        subject, is_present = negation_match[2], False
    if not re.search(r"[^\W\d]", subject):
        return None
    caption = f"{_NEUTRAL_CAPTION} of {subject}"
    return CaptionPair(caption, _NEUTRAL_CAPTION) if is_present else CaptionPair(_NEUTRAL_CAPTION, caption)


def is_yes_or_no(name: str) -> bool:
    return name.lower() in _BOOLEAN_LABELS


def extract_subject(question: str) -> str:
    """Return what a prompt asks about: "a dog" for "Is there a dog in this photo? Answer yes or no."."""
    sentences = _SENTENCE_PATTERN.findall(question.lower())
    questions = [sentence for sentence in sentences if sentence.endswith("?")]
    words = re.findall(r"[\w'-]+", _STOP_WORDS.sub(" ", " ".join(questions or sentences)))
    return _DANGLING_CONNECTIVES.sub("", " ".join(words))
