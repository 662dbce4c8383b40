"""Adapters for OpenAI's moderation API and its chat API, which vLLM, Ollama and llama.cpp also implement."""

import re
import threading
from dataclasses import replace
from typing import Any

from blindprobe.arrays import Array
from blindprobe.data.class_list import read_class_list
from blindprobe.errors import UsageError
from blindprobe.responses.response import Response
from blindprobe.victims.remote import failures, openai_errors
from blindprobe.victims.remote.chat_parameters import OptionalParameters
from blindprobe.victims.remote.chat_parser import ChatOutputParser
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.extraction import NULL_REFUSAL
from blindprobe.victims.remote.service import ApiKeySpec, Service, expect_format

# Servers report a normal end as "stop", "eos_token", "end_turn" and so on, or omit the reason. With any other finish
# reason, the text may be truncated.
_NORMAL_FINISH_REASON = re.compile(r"(?:stop|eos|end|complete)\w*|", re.I)
# Matched as prefixes, because Gemini appends the cause to the finish reason.
_REFUSAL_FINISH_REASONS = ("content_filter", "refusal")
_OTHER_OUTPUT_KEYS = ("reasoning", "reasoning_content", "tool_calls")


class _OpenAI(Service):
    api_key_spec = ApiKeySpec("OPENAI_API_KEY", "Authorization", (".openai.com",), "Bearer ", is_required=False)

    def get_default_url(self) -> str:
        return "https://api.openai.com/v1"

    def build_operation_url(self, operation: str) -> str:
        """Return the URL of `operation`. TARGET may be the server root, the SDK's `base_url`, or that URL itself."""
        base_path = (self.address.path or "/v1").removesuffix(operation)
        return self.address.build_url(base_path + operation)

    def send_request(self, request: HttpRequest) -> HttpResponse:
        return openai_errors.apply_error_status(super().send_request(request))

    def is_refusal(self, http_response: HttpResponse) -> bool:
        """An exhausted budget is never a refusal, even if --refusal names its status."""
        return super().is_refusal(http_response) and not failures.is_budget_exhausted(http_response)

    def build_image_part(self, image: Array) -> dict[str, Any]:
        return {
            "type": "image_url",
            "image_url": {"url": f"data:{self.pixels.media_type};base64,{self.encode_base64(image)}"},
        }


class Chat(_OpenAI):
    adapter_name = "chat"
    adapter_options = ("model", "prompt")
    default_images_in_flight = 4  # a small server queues requests, and the queue time counts toward --timeout

    def configure_adapter(self) -> None:
        options = self.options
        if not (options.model and options.prompt and options.classes):
            raise UsageError(
                "chat requires --model, --prompt and --classes, as in --prompt 'Is there an animal? Answer yes or "
                "no.' --classes yes,no"
            )
        self.info = replace(self.info, prompt=options.prompt)
        self._output_parser = ChatOutputParser(read_class_list(options.classes), options.refusal, options.prompt)
        self._optional_parameters = OptionalParameters()
        self._has_logprobs = False
        self._token_count_lock = threading.Lock()

    def build_request(self, images: Array) -> HttpRequest:
        return self._build_completion_request(images, self._optional_parameters.get_values())

    def send_images(self, images: Array) -> HttpResponse:
        """Raise `TransientError` if the server rejects an optional parameter, which the retry lowers or omits."""
        parameters = self._optional_parameters.get_values()
        http_response = self.send_request(self._build_completion_request(images, parameters))
        is_rejected = http_response.status in (400, 403, 422) and not openai_errors.is_content_filter(http_response)
        if is_rejected and self._optional_parameters.reduce_rejected_parameter(parameters, http_response.text):
            raise failures.build_transient_error(http_response)
        return http_response

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        openai_errors.raise_for_error(http_response)
        with expect_format('"choices" with a message', http_response):
            completion = http_response.parse_json()
            self._count_tokens(completion.get("usage") or {})
            return [self._parse_choice(completion["choices"][0])]

    def is_refusal(self, http_response: HttpResponse) -> bool:
        return super().is_refusal(http_response) or openai_errors.is_content_filter(http_response)

    def _build_completion_request(self, images: Array, parameters: dict[str, int]) -> HttpRequest:
        content = [self.build_image_part(images[0]), {"type": "text", "text": self.options.prompt}]
        body = {"model": self.options.model, "messages": [{"role": "user", "content": content}]}
        return HttpRequest.from_json(self.build_operation_url("/chat/completions"), body | parameters)

    def _parse_choice(self, choice: dict[str, Any]) -> Response:
        finish_reason = choice.get("finish_reason") or ""
        if finish_reason.startswith(_REFUSAL_FINISH_REASONS):
            return Response.from_refusal(self.secrets.format_excerpt(finish_reason))
        message = choice["message"]
        chunks = _get_chunks(message)
        if refusal := _join_chunks(chunks, "refusal"):
            return Response.from_refusal(self.secrets.format_excerpt(refusal))
        content = _join_chunks(chunks, "text")
        excerpt = self.secrets.format_excerpt(content)
        if not _NORMAL_FINISH_REASON.fullmatch(finish_reason):
            return Response.from_unparsed_text(excerpt)
        if not chunks and not any(message.get(key) for key in _OTHER_OUTPUT_KEYS):
            return Response.from_refusal(NULL_REFUSAL)
        label = self._output_parser.parse_class(content)
        if label is None:
            is_refusal = self._output_parser.is_explicit_refusal(content)
            return Response.from_refusal(excerpt) if is_refusal else Response.from_unparsed_text(excerpt)
        tokens = (choice.get("logprobs") or {}).get("content") or []
        # After the first log-probabilities, every response gets scores, so that the response schema stays the same.
        if tokens:
            self._has_logprobs = True
        if not self._has_logprobs:
            return Response((label,), None, raw_text=excerpt)
        scores = self._output_parser.compute_scores(label, content, tokens)
        return replace(Response.from_scored_labels(list(scores), list(scores.values())), raw_text=excerpt)

    def _count_tokens(self, usage: dict[str, Any]) -> None:
        if not usage:
            return
        with self._token_count_lock:
            self.token_counts["input"] += usage.get("prompt_tokens") or 0
            self.token_counts["output"] += usage.get("completion_tokens") or 0


def _get_chunks(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the refusal and the content of `message` as typed chunks, the form that Mistral's reasoning models use."""
    content = message.get("content") or []
    chunks = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    if message.get("refusal"):
        chunks.append({"type": "refusal", "refusal": message["refusal"]})
    return chunks


def _join_chunks(chunks: list[dict[str, Any]], chunk_type: str) -> str:
    return "".join(chunk[chunk_type] for chunk in chunks if chunk["type"] == chunk_type)


class Moderation(_OpenAI):
    adapter_name = "openai-moderation"
    adapter_options = ("model",)

    def configure_adapter(self) -> None:
        self.info = replace(self.info, is_multi_label=True, is_content_filter=True, score_scale="probabilities")

    def build_request(self, images: Array) -> HttpRequest:
        body = {"model": self.options.model or "omni-moderation-latest", "input": [self.build_image_part(images[0])]}
        return HttpRequest.from_json(self.build_operation_url("/moderations"), body)

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        openai_errors.raise_for_error(http_response)
        with expect_format('"results" with category_scores that apply to images', http_response):
            (result,) = http_response.parse_json()["results"]
            # Text-only categories score 0 for every image.
            categories = [
                category
                for category, input_types in result["category_applied_input_types"].items()
                if "image" in input_types
            ]
            if not categories:
                raise LookupError("no moderation category applies to images")
            return [
                Response.from_scored_labels(
                    categories, [result["category_scores"][category] for category in categories]
                )
            ]
