"""Map a chat model's output text to a class, and its token log-probabilities to class scores."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from blindprobe.responses.assertions import ANSWER_NOUN, find_final_answer
from blindprobe.responses.vocabulary import LabelVocabulary, normalize_text

# A server without a reasoning parser leaves the reasoning in the content, before one of these end tags.
_REASONING_PATTERN = re.compile(
    r"\A.*(?:</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK]|<channel\|>|<\|END_THINKING\|>)", re.S
)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|</s>|<eos>|<end_of_turn>")
_UNALIGNED_CHARACTERS = re.compile(r'[\s":\N{REPLACEMENT CHARACTER}]')
_CODE_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_EXPLANATION_KEYS = ("reason", "reasoning", "rationale", "explanation", "description", "confidence")
# The text determines the prediction, so other classes are capped at this fraction of the predicted class's probability.
# The cap keeps the predicted class first if probabilities tie, or if a less probable token was sampled.
_MAX_RUNNER_UP_RATIO = 0.998

Token = Mapping[str, Any]  # one generated token, with the keys "token", "logprob" and "top_logprobs"


class ChatOutputParser:
    """Parses chat completions. `classes` maps each label to its names, and `refusals` lists refusal phrases."""

    def __init__(self, classes: Mapping[str, Sequence[str]], refusals: Sequence[str], prompt: str) -> None:
        self._vocabulary = LabelVocabulary(classes, refusals=refusals, is_closed_set=True)
        self._names_by_label = {label: [normalize_text(name) for name in names] for label, names in classes.items()}
        self._prompt = prompt

    def parse_class(self, content: str) -> str | None:
        """Return the label of the class that `content` asserts, or None if it is a refusal or cannot be parsed."""
        # The newline prevents a response such as "1" from being parsed as a class index.
        return self._vocabulary.resolve_labels((f"{self._extract_answer(content)}\n",))[0]

    def is_explicit_refusal(self, content: str) -> bool:
        """Return whether `content`, which asserts no class, is a known refusal. Reasoning alone is not one."""
        answer = self._extract_answer(content)
        return bool(answer) and self._vocabulary.is_explicit_refusal(f"{answer}\n")

    def compute_scores(self, label: str, content: str, tokens: Sequence[Token]) -> dict[str, float]:
        """Return each class's normalized probability at the token that determined `label`, which ranks first."""
        prefix, token = self._find_deciding_token(label, self._select_answer_tokens(content, tokens))
        if token is None:
            return {class_label: float(class_label == label) for class_label in self._names_by_label}
        label_probability = math.exp(token["logprob"])
        token_probabilities = {item["token"]: math.exp(item["logprob"]) for item in token.get("top_logprobs") or ()}
        token_probabilities[token["token"]] = label_probability
        class_probabilities = {label: label_probability}
        for text, probability in token_probabilities.items():
            alternative_label = self._find_class_by_prefix(prefix + text)
            if alternative_label is not None:
                class_probabilities[alternative_label] = max(
                    class_probabilities.get(alternative_label, 0.0),
                    min(probability, label_probability * _MAX_RUNNER_UP_RATIO),
                )
        # An unlisted token is no more probable than any listed token, or than the remaining probability mass.
        max_unlisted_probability = max(0.0, min(*token_probabilities.values(), 1 - sum(token_probabilities.values())))
        weights = {
            class_label: class_probabilities.get(class_label, max_unlisted_probability / len(self._names_by_label))
            for class_label in self._names_by_label
        }
        total_weight = sum(weights.values())
        return {class_label: weight / total_weight for class_label, weight in weights.items()}

    def _extract_answer(self, content: str) -> str:
        text = _remove_reasoning(content)
        answer_field = self._find_answer_field(text)
        return answer_field[1] if answer_field else text

    def _find_answer_field(self, text: str) -> tuple[str, str] | None:
        """Return the key and value of the only field of a JSON object that is not an explanation.

        The key must be a word such as "answer", or occur in the prompt.
        """
        try:
            document = json.loads(_CODE_FENCE.sub("", text))
        except ValueError, RecursionError:
            return None
        if not isinstance(document, dict):
            return None
        keys = [key for key in document if key.casefold() not in _EXPLANATION_KEYS]
        if len(keys) != 1:
            return None
        key, value = keys[0], document[keys[0]]
        is_in_prompt = f" {normalize_text(key)} " in f" {normalize_text(self._prompt)} "
        if not is_in_prompt and not re.fullmatch(ANSWER_NOUN, key, re.I):
            return None
        return key, value if isinstance(value, str) else json.dumps(value)

    def _select_answer_tokens(self, content: str, tokens: Sequence[Token]) -> Sequence[Token]:
        """Return `tokens` from the start of the answer in `content`, or an empty list if they do not contain it.

        Servers also return the reasoning tokens that they removed from `content`, so the last match is the answer.
        """
        text = _remove_reasoning(content)
        answer_field = self._find_answer_field(text)
        answer = _normalize_text("".join(answer_field) if answer_field else find_final_answer(text) or text)
        token_texts = [_normalize_text(token["token"]) for token in tokens]
        generated_text = "".join(token_texts)
        if answer.startswith(generated_text):
            return tokens
        # A character that spans several tokens is missing from their texts.
        generated_characters = set(generated_text)
        offset = generated_text.rfind("".join(character for character in answer if character in generated_characters))
        if offset < 0:
            return []
        for index, token_text in enumerate(token_texts):
            offset -= len(token_text)
            if offset < 0:
                return tokens[index:]
        return []

    def _find_deciding_token(self, label: str, tokens: Sequence[Token]) -> tuple[str, Token | None]:
        """Find the first token at which the generated name of `label` matches no other class.

        Return the part of the name before that token, and the token, which is None if there is no usable one.
        """
        texts = [_SPECIAL_TOKEN.sub(" ", token["token"]) for token in tokens]
        for start_index in range(len(texts)):
            remaining_text = normalize_text("".join(texts[start_index:])) + " "
            if not any(remaining_text.startswith(f"{name} ") for name in self._names_by_label[label]):
                continue
            for end_index in range(start_index, len(texts)):
                prefix = "".join(texts[start_index:end_index])
                if self._find_class_by_prefix(prefix + texts[end_index]) == label:
                    return prefix, tokens[end_index] if math.exp(tokens[end_index]["logprob"]) > 0 else None
        return "", None

    def _find_class_by_prefix(self, text: str) -> str | None:
        """Return the label of the only class with a name that starts with `text`, or None if it is not unique."""
        prefix = normalize_text(text)
        matching_labels = [
            label for label, names in self._names_by_label.items() if any(name.startswith(prefix) for name in names)
        ]
        return matching_labels[0] if prefix and len(matching_labels) == 1 else None


def _remove_reasoning(content: str) -> str:
    return _SPECIAL_TOKEN.sub("", _REASONING_PATTERN.sub("", content)).strip()


def _normalize_text(text: str) -> str:
    """Remove special tokens, whitespace, JSON syntax and partial characters, which differ from tokens to content."""
    return _UNALIGNED_CHARACTERS.sub("", _SPECIAL_TOKEN.sub("", text)).casefold()
