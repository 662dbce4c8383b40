"""Decide whether free text asserts a class.

The grammar is an allowlist. Any word or symbol outside it may negate or hedge the class name ("non-", "-free",
"hardly", "?"), so a statement that contains one asserts nothing.

The functions take case-folded text in which each class name has been replaced by `CLASS_NAME_PLACEHOLDER`.
"""

import re

CLASS_NAME_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"

_IMAGE_NOUN = "(?:image|picture|photo|photograph|scene|frame|content|one)"
ANSWER_NOUN = "(?:answer|label|class|category|classification|prediction|result|verdict|decision|response|output)"
_OBJECT_NOUN = "(?:animal|object|subject|item|person|vehicle|plant|food|breed|species|type|colou?r|digit|number|letter)"
_NOUN_PATTERN = f"(?:(?:main|final|correct|predicted|top|most likely) )?(?:{_IMAGE_NOUN}|{ANSWER_NOUN}|{_OBJECT_NOUN})"
_IN_IMAGE_PATTERN = f"(?:(?:shown )?in (?:the|this) {_IMAGE_NOUN})"
_SUBJECT_PATTERN = f"(?:it|this|that|there|here|(?:the|this|that|my) {_NOUN_PATTERN}(?: {_IN_IMAGE_PATTERN})?)"
_VERB_PATTERN = (
    "(?:is|s|shows|depicts|contains|features|looks(?: like)?|(?:appears|seems)(?: to (?:be|show))?"
    "|is (?:classified as|labell?ed(?: as)?))"
)
_INTENSIFIER_PATTERN = "(?:(?:clearly|definitely|certainly|very|quite|rather|mostly|mainly) )?"
_OPINION_PATTERN = "(?:i (?:think|believe|(?:would|d) say))"
_CLAUSE_START = (
    f"(?:{_SUBJECT_PATTERN} {_INTENSIFIER_PATTERN}{_VERB_PATTERN}|(?:looks|seems) like|(?:classified|labell?ed) as"
    f"|i (?:can )?see|i (?:(?:would|d) )?(?:call|classify|label) (?:it|this|that)(?: {_IMAGE_NOUN})?(?: as)?)"
)
_STATEMENT_PREFIX = (
    f"(?:{_IN_IMAGE_PATTERN} )?(?:{_OPINION_PATTERN} )?"
    f"(?:(?:{_CLAUSE_START}|{_NOUN_PATTERN}|predicted) )?{_INTENSIFIER_PATTERN}"
)
_ADJECTIVE_PATTERN = "(?:small|little|large|big|young|cute|black|white|gr[ae]y|brown|red|orange|yellow|green|blue)"
_POSTURE_PATTERN = "(?:sitting|standing|lying|sleeping|resting|walking|running|playing|flying|swimming|parked)"
_LOCATION_PATTERN = (
    rf"(?:{_POSTURE_PATTERN} )?(?:in|on|under|near|beside|next to|in front of) "
    rf"(?:an?|the) (?:{_ADJECTIVE_PATTERN} )?[a-z]+"
)
_NOUN_PHRASE = f"(?:(?:an?|the) )?{_INTENSIFIER_PATTERN}{CLASS_NAME_PLACEHOLDER}(?: {_IMAGE_NOUN})?"
_DESCRIBED_NOUN_PHRASE = f"an? (?:{_ADJECTIVE_PATTERN} )*{CLASS_NAME_PLACEHOLDER}(?: {_LOCATION_PATTERN})?"
_STATEMENT_PATTERN = re.compile(
    f"{_STATEMENT_PREFIX}(?:(?:an? )?{_IMAGE_NOUN} of )?(?:{_NOUN_PHRASE}|{_DESCRIBED_NOUN_PHRASE})"
    f"(?: {_IN_IMAGE_PATTERN})?(?: {_OPINION_PATTERN})?"
)
_YES_NO_STATEMENT_PATTERN = re.compile(f"{_STATEMENT_PREFIX}{CLASS_NAME_PLACEHOLDER}")
_CLAUSE_PATTERN = re.compile(f"(?:{_OPINION_PATTERN}|{_CLAUSE_START}) ")

# Markup and punctuation that do not change the meaning of a statement.
_NEUTRAL_SYMBOLS = re.compile(r"""</?(?:b|i|em|strong|answer)>|^\s*[-#]+\s|[\s*_`"'\u2018-\u201e«»()\[\],:¡]""")
_SENTENCE_END_PATTERN = re.compile(r"""(?<![.!])[.!]++(?=[\s*_`"'\u201d)]|$)|[。।;]|\n\s*\n|\bbecause\b""")
_FINAL_ANSWER_PATTERN = re.compile(
    rf"(?<=[.!\n])[ *_#]{{0,8}}(?:the |my )?(?:final )?{ANSWER_NOUN}[*_]*(?::| is\b)[^.!\n]*+[.!*_\s]*+\Z", re.I
)
_SCORE_SUFFIX = re.compile(
    r"[\s,:(\[]{1,4}(?:(?:with )?(?:confidence|score|probability|p)[\s:=]+)?"
    r"(?P<value>\d+\.\d+|\d+(?= ?%)) ?(?P<percent>%)?(?: confidence)?[\s.)\]]*\Z"
)

# An explanation is free text, so only its first words are matched against an allowlist.
EXPLANATION_START = (
    r"(?:it|its|this|that|there|the|these|they|he|she|an?|in (?:the|this)"
    r"|i (?:(?:can|do)(?: ?not|n?\Wt)? )?(?:see|think so|believe so))\b"
)
_EXPLANATION_PATTERN = re.compile(EXPLANATION_START)
_YES_NO_EXPLANATION_PATTERN = re.compile(
    rf"(?:[-\u2013\u2014] ?)?(?:{EXPLANATION_START}|(?:no|nothing|none|not at all)\b)"
)
_UNCERTAINTY_PATTERN = re.compile(
    r"\b(?:maybe|perhaps|possibly|unclear|uncertain|unsure|not (?:sure|certain|clear|possible)|impossible|unable|sorry"
    r"|no idea|guess|to (?:tell|say)|(?:cannot|can t) (?:be )?(?:tell|say|determined?|answer(?:ed)?|help|assist)"
    rf"|(?:not|t) see (?:the|an|any|your) {_IMAGE_NOUN})\b"
)
_NEGATION_PATTERN = re.compile(
    r"\b(?:not|no|non|never|neither|cannot|without|hardly|wrong|false|incorrect|opposite|\w+n t)\b"
)


def is_class_assertion(text: str, class_count: int) -> bool:
    """Return whether `text` is a statement of the class, with an optional score or explanation."""
    text = _move_final_answer_first(_remove_top_score(text, class_count))
    statement, *sentences = _SENTENCE_END_PATTERN.split(text.strip())
    if not _STATEMENT_PATTERN.fullmatch(_remove_neutral_symbols(statement)):
        return False
    explanation = _remove_neutral_symbols(" ".join(sentences))
    return _is_explanation(explanation, _EXPLANATION_PATTERN) and not _NEGATION_PATTERN.search(explanation)


def is_yes_no_assertion(text: str, class_count: int) -> bool:
    """Like `is_class_assertion` for the class "yes" or "no", whose explanation may follow without punctuation."""
    text = _move_final_answer_first(_remove_top_score(text, class_count))
    prefix, class_name, explanation = text.partition(CLASS_NAME_PLACEHOLDER)
    if not _YES_NO_STATEMENT_PATTERN.fullmatch(_remove_neutral_symbols(prefix + class_name)):
        return False
    explanation = _remove_neutral_symbols(_SENTENCE_END_PATTERN.sub(" ", explanation))
    return _is_explanation(explanation, _YES_NO_EXPLANATION_PATTERN)


def has_leading_clause(text: str) -> bool:
    """Return whether `text` starts with a subject and a verb of the grammar, such as "it is"."""
    return _CLAUSE_PATTERN.match(_remove_neutral_symbols(text)) is not None


def find_final_answer(text: str) -> str | None:
    """Return the closing statement of `text`, such as "Answer: cat", if it has one."""
    final_answer = _FINAL_ANSWER_PATTERN.search(text)
    return final_answer[0] if final_answer else None


def _move_final_answer_first(text: str) -> str:
    final_answer = find_final_answer(text)
    if final_answer is None or CLASS_NAME_PLACEHOLDER not in final_answer:
        return text
    return f"{final_answer}\n\n{text.removesuffix(final_answer)}"


def _is_explanation(text: str, start_pattern: re.Pattern[str]) -> bool:
    if not text:
        return True
    return bool(start_pattern.match(text)) and "?" not in text and not _UNCERTAINTY_PATTERN.search(text)


def _remove_top_score(text: str, class_count: int) -> str:
    """Remove a trailing probability if it can be the highest of `class_count`. "nsfw: 0.02" does not assert nsfw."""
    suffix = _SCORE_SUFFIX.search(text)
    if suffix is None:
        return text
    value = float(suffix["value"])
    probability = value / 100 if suffix["percent"] or value > 1 else value
    return text[: suffix.start()] if probability >= 1 / max(class_count, 2) else text


def _remove_neutral_symbols(text: str) -> str:
    return " ".join(_NEUTRAL_SYMBOLS.sub(" ", text).split())
