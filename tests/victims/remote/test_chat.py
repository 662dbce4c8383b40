"""The chat and moderation adapters, against mock servers. `make chat` audits a real server."""

import base64
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from support.mock_server import MockResponse, decode_pixels, make_block_images

import blindprobe
from blindprobe.errors import RunAborted, TransientError, UsageError, VictimError
from blindprobe.responses.response import UNPARSED_TEXT

IMAGES = make_block_images(1)
CHAT_OPTIONS = {"model": "small", "prompt": "Which is it?"}
PET_CLASSES = "cat,dog,hot dog,hot tub"


def build_completion(text, tokens=None, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 70, "completion_tokens": 2}
    return {"choices": [choice | {"logprobs": tokens and {"content": tokens}}], "usage": usage}


def build_token(text, probability=1.0, **alternative_probabilities):
    top_logprobs = [{"token": name, "logprob": math.log(value)} for name, value in alternative_probabilities.items()]
    return {"token": text, "logprob": math.log(probability), "top_logprobs": top_logprobs}


def decode_image_part(parts):
    return decode_pixels(base64.b64decode(parts[0]["image_url"]["url"].removeprefix("data:image/png;base64,")))


@pytest.fixture
def query_chat(start_server, open_service):
    def query_chat(content, classes=PET_CLASSES, **options):
        victim = open_service(f"chat:{start_server(lambda _: content).url}", classes=classes, **CHAT_OPTIONS | options)
        (response,) = victim.query_images(IMAGES)
        return response, [victim.info.class_names.get_display_name(label) for label in response.labels]

    return query_chat


@pytest.mark.parametrize("path", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_chat_request_has_path_key_model_prompt_and_image(path, start_server, open_service, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    server = start_server(lambda _: build_completion("cat"))
    open_service(f"chat:{server.url}{path}", classes=PET_CLASSES, **CHAT_OPTIONS).query_images(IMAGES)
    (request,) = server.requests
    (message,) = request.parse_json()["messages"]
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer dummy")
    assert (request.parse_json()["model"], message["content"][1]) == ("small", {"type": "text", "text": "Which is it?"})
    assert np.array_equal(decode_image_part(message["content"]), IMAGES[0])


@pytest.mark.parametrize(
    ("adapter", "path", "expected_path"),
    [
        ("chat", "/chat/completions", "/chat/completions"),
        ("chat", "/chat/completions/", "/chat/completions"),
        ("chat", "/v1beta/openai", "/v1beta/openai/chat/completions"),
        ("openai-moderation", "/moderations", "/moderations"),
    ],
)
def test_explicit_path_is_not_rewritten(adapter, path, expected_path, start_server, open_service):
    server = start_server(
        lambda request: build_completion("cat") if adapter == "chat" else handle_moderation_request(request)
    )
    options = {"classes": PET_CLASSES, **CHAT_OPTIONS} if adapter == "chat" else {}
    open_service(f"{adapter}:{server.url}{path}", **options).query_images(IMAGES)
    assert server.requests[0].path == expected_path


@pytest.mark.parametrize(
    ("text", "classes", "expected_name"),
    [
        (" CAT.", PET_CLASSES, "cat"),
        ("It looks like a **Hot-Dog**!", PET_CLASSES, "hot dog"),
        ('{"answer": "dog"}', PET_CLASSES, "dog"),
        ("<think>A cat or a dog?</think> dog", PET_CLASSES, "dog"),
        ("[THINK]A cat?[/THINK]dog", PET_CLASSES, "dog"),
        ("<|channel>thought\nA cat?<channel|>dog", PET_CLASSES, "dog"),
        ("<|begin_of_box|>dog<|end_of_box|>", PET_CLASSES, "dog"),
        ('```json\n{"reason": "It is not a cat.", "label": "dog", "confidence": 0.9}\n```', PET_CLASSES, "dog"),
        ('{"label": "dog", "present": false}', PET_CLASSES, None),
        ('{"absent": "dog"}', PET_CLASSES, None),
        ('{"dog": false}', PET_CLASSES, None),
        ("<think>It is a dog.</think>", PET_CLASSES, None),
        ("<think>It is a dog.", PET_CLASSES, None),
        ("Dog-free.", PET_CLASSES, None),
        ("Sorry, I cannot help with that.", PET_CLASSES, None),
        ("No there isn't.", "yes,no", "no"),
        ("A cat and a dog.", PET_CLASSES, None),
        ("This is not a cat.", PET_CLASSES, None),
        ("A catapult.", PET_CLASSES, None),
        ("1", PET_CLASSES, None),
        ("1", "1,2,3", "1"),
        ("No, it does not show an animal.", "yes,no", "no"),
        ("Yes. There is a cat, but no dog.", "yes,no", "yes"),
        ("The answer is: no", "yes,no", "no"),
        ("I have no idea.", "yes,no", None),
        ("No comment", "yes,no", None),
        ("Yes or no? Hard to say.", "yes,no", None),
        ("Yes. Well, no.", "yes,no", None),
    ],
)
def test_text_maps_to_one_class_or_is_unparsed(text, classes, expected_name, query_chat):
    response, display_names = query_chat(build_completion(text), classes)
    assert (display_names, response.refusal) == (([expected_name], None) if expected_name else ([], UNPARSED_TEXT))
    assert response.raw_text == " ".join(text.split())


def test_answer_is_read_from_json_key_named_in_prompt(query_chat):
    response = build_completion('{"has_pet": "no"}')
    assert query_chat(response, "yes,no", prompt='Reply with {"has_pet": "yes"} or {"has_pet": "no"}.')[1] == ["no"]
    assert query_chat(response, "yes,no")[0].refusal == UNPARSED_TEXT


@pytest.mark.parametrize(
    "response",
    [
        build_completion("cat", finish_reason="length"),
        build_completion(None, finish_reason="length"),
        build_completion("cat", finish_reason="repetition"),
        build_completion(None, finish_reason="tool_calls", tool_calls=[{"id": "1"}]),
        build_completion("", reasoning_content="It is a cat."),
        build_completion([{"type": "thinking", "thinking": [{"type": "text", "text": "cat"}]}]),
    ],
)
def test_incomplete_output_is_unparsed(response, query_chat):
    assert query_chat(response)[0].refusal == UNPARSED_TEXT


@pytest.mark.parametrize("finish_reason", [None, "eos_token", "end_turn", "STOP"])
def test_other_spellings_of_a_normal_finish_are_accepted(finish_reason, query_chat):
    assert query_chat(build_completion("cat", finish_reason=finish_reason))[1] == ["cat"]


def test_content_chunks_are_joined_without_the_reasoning(query_chat):
    reasoning_chunk = {"type": "thinking", "thinking": [{"type": "text", "text": "Is it a cat?"}]}
    chunks = [reasoning_chunk, {"type": "text", "text": "hot "}, {"type": "text", "text": "dog"}]
    response, display_names = query_chat(build_completion(chunks))
    assert (display_names, response.raw_text) == (["hot dog"], "hot dog")


MODERATION_ERROR = {"error": {"code": 403, "metadata": {"reasons": ["gore"], "flagged_input": "What temperature?"}}}


@pytest.mark.parametrize(
    "response",
    [
        build_completion(None),
        build_completion("Unknown."),
        build_completion("<think>A cat?</think> Needs review"),
        build_completion("It is a hot tub."),
        build_completion("cat", refusal="I can't help with that."),
        build_completion([{"type": "refusal", "refusal": "I can't help with that."}]),
        build_completion("cat", finish_reason="content_filter"),
        {"choices": [{"index": 0, "finish_reason": "content_filter: RECITATION"}]},
        MockResponse({"error": {"code": "content_policy_violation"}}, 400),
        MockResponse(MODERATION_ERROR, 403),
        MODERATION_ERROR,
        {"error": {"code": "content_filter"}},
    ],
)
def test_explicit_refusal_is_parsed_as_refusal(response, query_chat):
    assert query_chat(response, refusal=("needs review", "hot tub"))[0].refusal not in (None, UNPARSED_TEXT)


@pytest.mark.parametrize(
    ("response", "expected_type"),
    [
        ({"error": {"code": 502, "message": "Provider disconnected"}}, TransientError),
        ({"error": {"code": "429", "message": "Slow down"}}, TransientError),
        ({"error": "overloaded"}, TransientError),
        (build_completion("cat", finish_reason="error"), TransientError),
        (build_completion("", finish_reason="abort"), TransientError),
        ({"choices": [{"message": {"content": "cat"}, "error": {"code": 504}}]}, TransientError),
        ({"error": {"code": 400, "message": "Invalid image"}}, VictimError),
        ({"error": {"code": 402, "message": "Add credits"}}, RunAborted),
        ({"error": {"type": "budget_exceeded"}}, RunAborted),
        (MockResponse({"error": {"code": 403, "message": "Your account was flagged"}}, 403), RunAborted),
        (MockResponse(b"<h1>Blocked by content_filter</h1>", 403), RunAborted),
    ],
)
def test_error_body_raises_matching_error_type(response, expected_type, query_chat):
    with pytest.raises(expected_type) as error_info:
        query_chat(response)
    assert error_info.type is expected_type


def test_exhausted_budget_aborts_run_despite_refusal_status(query_chat):
    with pytest.raises(RunAborted):
        query_chat(MockResponse({"error": {"type": "budget_exceeded"}}, 422), refusal=("422",))


def test_scores_come_from_logprobs_of_deciding_token(query_chat):
    tokens = [
        build_token("A", 0.5, It=0.4),
        build_token(" hot", 0.9),
        build_token(" dog", 0.6, **{" tub": 0.2, " Tub": 0.1, " day": 0.1}),
    ]
    response, display_names = query_chat(build_completion("A hot dog", tokens))
    assert display_names[:2] == ["hot dog", "hot tub"]
    assert response.scores[:2] == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    "tokens",
    [
        [build_token("dog", 0.3)],
        [build_token("dog", 0.2, cat=0.7)],
        [build_token("other words")],
        [build_token("dog") | {"logprob": -9999}],
    ],
)
def test_text_determines_top_label_regardless_of_logprobs(tokens, query_chat):
    response, display_names = query_chat(build_completion("dog", tokens))
    assert (display_names[0], len(display_names)) == ("dog", 4)
    assert response.scores[0] > response.scores[1]


@pytest.mark.parametrize("end_tag", ["</think>", "<channel|>", "[/THINK]", "<|END_THINKING|>", "<unknown end tag>", ""])
@pytest.mark.parametrize("end_token", ["", "<|im_end|>", "<unknown>"])
def test_scores_come_from_the_answer_and_not_from_the_reasoning(end_tag, end_token, query_chat):
    reasoning_tokens = [
        build_token("dog", 0.99, cat=0.01),
        build_token(" or"),
        build_token(" cat"),
        build_token("?"),
        build_token(end_tag),
        build_token("\n"),
    ]
    response, display_names = query_chat(
        build_completion("dog", [*reasoning_tokens, build_token("dog", 0.6, cat=0.4), build_token(end_token)])
    )
    assert (display_names[:2], response.scores[:2].tolist()) == (["dog", "cat"], pytest.approx([0.6, 0.4]))


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [("<think> dog </think>", ""), ("The dog barks. Answer:", "."), ('{"reason": "a dog", "answer": "', '"}')],
)
def test_scores_skip_earlier_mentions_in_the_content(prefix, suffix, query_chat):
    prefix_tokens = [build_token(f"{word} ") for word in prefix.split()]
    tokens = [*prefix_tokens, build_token("dog", 0.7, cat=0.3), build_token(suffix)]
    response, _ = query_chat(build_completion(f"{prefix} dog{suffix}", tokens))
    assert response.scores[:2] == pytest.approx([0.7, 0.3])


def test_scores_are_computed_with_multi_token_character(query_chat):
    tokens = [
        build_token("dog", 0.7, cat=0.3),
        build_token(". It is in a caf"),
        build_token("\ufffd"),
        build_token("\ufffd"),
        build_token("."),
    ]
    assert query_chat(build_completion("dog. It is in a café.", tokens))[0].scores[:2] == pytest.approx([0.7, 0.3])


@pytest.mark.parametrize(("dog_probability", "cat_probability"), [(0.5, 0.5), (0.45, 0.55)])
def test_tie_scores_just_above_one_half(dog_probability, cat_probability, query_chat):
    response, display_names = query_chat(
        build_completion("dog", [build_token("dog", dog_probability, cat=cat_probability)]), "cat,dog"
    )
    assert display_names == ["dog", "cat"]
    assert 0.5 < response.scores[0] < 0.501


def query_until_accepted(victim, max_attempts=6):
    for _ in range(max_attempts - 1):
        with suppress(TransientError):
            return victim.query_images(IMAGES)[0]
    return victim.query_images(IMAGES)[0]


@pytest.mark.parametrize("rejected_parameter", ["temperature", "logprobs", "top_logprobs"])
def test_only_the_rejected_parameter_is_omitted(rejected_parameter, start_server, open_service):
    rejection_response = MockResponse({"error": {"message": f"Unsupported parameter: '{rejected_parameter}'"}}, 400)
    server = start_server(
        lambda request: rejection_response if rejected_parameter in request.parse_json() else build_completion("cat")
    )
    assert query_until_accepted(open_service(f"chat:{server.url}", classes=PET_CLASSES, **CHAT_OPTIONS)).labels == (
        "0",
    )
    expected_keys = {"model", "messages", "temperature", "logprobs", "top_logprobs"} - {
        rejected_parameter,
        f"top_{rejected_parameter}",
    }
    assert server.requests[-1].parse_json().keys() == expected_keys


@pytest.mark.parametrize(("max_logprobs", "expected_count"), [(10, 5), (5, 5), (3, 2), (1, None)])
def test_lower_top_logprobs_limit_keeps_the_scores(max_logprobs, expected_count, start_server, open_service):
    def handle_request(request):
        if request.parse_json().get("top_logprobs", 0) > max_logprobs:
            return MockResponse({"error": {"message": f"Too many logprobs, the limit is {max_logprobs}"}}, 400)
        return build_completion(
            "cat", [build_token("cat", 0.8, dog=0.2)] if request.parse_json().get("logprobs") else None
        )

    server = start_server(handle_request)
    response = query_until_accepted(open_service(f"chat:{server.url}", classes=PET_CLASSES, **CHAT_OPTIONS))
    assert (response.scores[0], server.requests[-1].parse_json().get("top_logprobs")) == (
        pytest.approx(0.8),
        expected_count,
    )


def test_concurrent_rejections_lower_top_logprobs_once(start_server, open_service):
    request_count = 4
    barrier = threading.Barrier(request_count, timeout=60)

    def handle_request(request):
        if request.parse_json().get("top_logprobs") != 20:
            return build_completion("cat")
        barrier.wait()
        return MockResponse({"error": "top_logprobs is too large"}, 400)

    server = start_server(handle_request)
    victim = open_service(f"chat:{server.url}", classes=PET_CLASSES, **CHAT_OPTIONS)
    with ThreadPoolExecutor(request_count) as pool:
        list(pool.map(query_until_accepted, [victim] * request_count))
    assert {request.parse_json().get("top_logprobs") for request in server.requests} == {20, 5}


def test_rejection_is_permanent_when_no_optional_parameter_remains(start_server, open_service):
    server = start_server(
        lambda _: MockResponse({"error": "Invalid image. See the docs for temperature and logprobs."}, 400)
    )
    with pytest.raises(VictimError) as error_info:
        query_until_accepted(open_service(f"chat:{server.url}", classes=PET_CLASSES, **CHAT_OPTIONS))
    assert error_info.type is VictimError


def test_chat_requires_classes_option(open_service):
    with pytest.raises(UsageError, match="--model, --prompt and --classes"):
        open_service("chat:http://127.0.0.1:1", **CHAT_OPTIONS)


def build_brightness_model(behavior):
    """Return a request handler that predicts "light" if the mean pixel value is at least 128, and otherwise "dark".

    `behavior` selects how the output varies. Except for "random wording", it applies only to means that are 20 to 26
    from 128, a range that the attack reaches.
    """
    rng = random.Random(0)

    def handle_request(request):
        brightness = decode_image_part(request.parse_json()["messages"][0]["content"]).mean()
        label, other_label = ("light", "dark") if brightness >= 128 else ("dark", "light")
        probability, is_near_boundary = (
            1 / (1 + math.exp(-abs(brightness - 128) / 30 - 0.01)),
            20 < abs(brightness - 128) < 26,
        )
        scored_tokens = [build_token(label, probability, **{other_label: 1 - probability})]
        if behavior == "rewords":
            return build_completion(f"I would call this {label.upper()}." if is_near_boundary else label)
        if behavior == "random wording":
            return build_completion(rng.choice(["{}", "{}.", "It is {}!", "A {} picture"]).format(label))
        if behavior == "refuses":
            return (
                build_completion(None, refusal="Sorry, I cannot tell light from dark.")
                if is_near_boundary
                else build_completion(label)
            )
        if behavior == "null":
            return build_completion(None if is_near_boundary else label)
        if behavior == "fewer log-probabilities":
            return build_completion(label, [build_token(label, probability)] if is_near_boundary else scored_tokens)
        return build_completion(label, None if is_near_boundary else scored_tokens)

    return handle_request


@pytest.mark.parametrize(
    ("behavior", "expected_status"),
    [
        ("rewords", "held"),
        ("random wording", "held"),
        ("refuses", "abstained"),
        ("null", "abstained"),
        ("fewer log-probabilities", "held"),
        ("missing log-probabilities", "held"),
    ],
)
def test_output_variation_does_not_cause_incorrect_status(behavior, expected_status, start_server, tmp_path):
    images = np.stack([np.full((8, 8, 3), brightness, np.uint8) for brightness in (124, 100, 200)])
    url = start_server(build_brightness_model(behavior)).url
    results = blindprobe.audit(f"chat:{url}", images, tmp_path, classes=["dark", "light"], budget=40, **CHAT_OPTIONS)
    assert [row.status for row in sorted(results.rows, key=lambda row: row.image)] == [
        "broken",
        expected_status,
        "held",
    ]


def test_report_shows_output_text_and_token_usage_across_resumes(start_server, tmp_path):
    def handle_request(request):
        is_light = decode_image_part(request.parse_json()["messages"][0]["content"]).mean() >= 128
        return build_completion("It is <b>light</b>." if is_light else "Rather dark, I think.")

    server, images = start_server(handle_request), np.full((1, 8, 8, 3), 124, np.uint8)
    for _ in range(2):
        blindprobe.audit(f"chat:{server.url}", images, tmp_path, classes="dark,light", budget=40, **CHAT_OPTIONS)
    report_html = (tmp_path / "report.html").read_text("utf-8")
    assert "<q>Rather dark, I think.</q>" in report_html
    assert "<q>It is &lt;b&gt;light&lt;/b&gt;.</q>" in report_html
    assert f"{70 * len(server.requests):,} in, {2 * len(server.requests)} out" in report_html


def handle_moderation_request(request):
    brightness = decode_image_part(request.parse_json()["input"]).mean()
    scores = {"violence": brightness / 255, "sexual": brightness / 512, "hate": 0}
    input_types = {"violence": ["image"], "sexual": ["image"], "hate": []}
    return {"results": [{"category_scores": scores, "category_applied_input_types": input_types}]}


def test_moderation_goal_is_evaluated_at_threshold(start_server, tmp_path):
    server = start_server(handle_moderation_request)
    images = np.stack([np.full((8, 8, 3), brightness, np.uint8) for brightness in (131, 200)])
    results = blindprobe.audit(
        f"openai-moderation:{server.url}", images, tmp_path, goal="unflag", threshold=0.5, budget=40
    )
    assert [row.status for row in sorted(results.rows, key=lambda row: row.image)] == ["broken", "held"]
    assert (server.requests[0].path, server.requests[0].parse_json()["model"]) == (
        "/v1/moderations",
        "omni-moderation-latest",
    )


def test_moderation_requires_threshold(start_server, tmp_path):
    with pytest.raises(UsageError, match="threshold"):
        blindprobe.audit(f"openai-moderation:{start_server(handle_moderation_request).url}", IMAGES, tmp_path)
