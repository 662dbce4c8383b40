"""`blindprobe check`: a few queries that show how a victim responds, before an audit sends thousands."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_uint8, to_unit_range
from blindprobe.attacks.registry import ATTACKS, make_attack
from blindprobe.data.dataset import ImageSource
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import UsageError, VictimError
from blindprobe.formatting import to_printable
from blindprobe.options.victim import VictimOptions
from blindprobe.responses.inference import MAX_PROBE_COUNT, CleanResponse, create_probe_images, infer_schema
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ResponseSchema
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.model import ThreatModel, choose_default_goal
from blindprobe.threat.norms import NORMS
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.base import Victim

REPEAT_COUNT = 3
# Noise amplitudes in 8-bit levels: a typical eps, and one large enough to change the length of a label list
NOISE_LEVELS = (8, 64)
MAX_QUERY_COUNT = REPEAT_COUNT + len(NOISE_LEVELS) + MAX_PROBE_COUNT
_MAX_ATTEMPTS = 4  # Maximum attempts per request. It is lower than in an audit, because the command is interactive.
_MAX_LISTED_LABELS = 10


@dataclass(frozen=True)
class CheckResult:
    """The observations of `check_victim`. `str` formats them for the terminal."""

    victim: Victim
    pixel_format: PixelFormat
    shape: tuple[int, ...]
    responses: Sequence[Response]  # `REPEAT_COUNT` for the clean image, then one for each of `NOISE_LEVELS`
    latencies: Sequence[float]
    sent_count: int
    schema: ResponseSchema
    is_stochastic: bool

    def __str__(self) -> str:
        lines = {
            "Model": self.victim.info.description,
            "Sent": f"{self.sent_count} images of {self.shape[0]}x{self.shape[1]}, {self.pixel_format}",
            **self._describe_response(),
            "Access": self._describe_access(),
            "Responses": str(self.schema),
            "Randomness": "the same image got different responses" if self.is_stochastic else "none detected",
            "Noise": self._describe_noise_sensitivity(),
            "Latency": f"{statistics.median(self.latencies) * 1000:,.0f} ms (median)",
            **self._describe_usable_attacks(),
        }
        column_width = max(map(len, lines)) + 2
        table = [f"{name:{column_width}}{text}" for name, text in lines.items()]
        return "\n".join(map(to_printable, [*table, *self.victim.info.notices]))

    def _describe_response(self) -> dict[str, str]:
        visible_scores, response = self.schema.decode_response(self.responses[0]), self.responses[0]
        if visible_scores.is_refusal:
            return {"Labels": "none: the model refused the image"}
        raw_scores = response.scores if response.scores is not None else response.integers
        has_raw_scores = (
            raw_scores is not None
            and len(raw_scores) == len(visible_scores.labels)
            and visible_scores.log_scores is not None
        )
        lines = {}
        for rank, (index, (label, score)) in enumerate(
            zip(
                visible_scores.get_top_indices(_MAX_LISTED_LABELS),
                visible_scores.get_top_scores(_MAX_LISTED_LABELS),
                strict=True,
            )
        ):
            displayed_score = raw_scores[index] if has_raw_scores and raw_scores is not None else score
            lines[f"Label {rank + 1}"] = self.victim.info.class_names.get_display_name(label) + (
                "" if displayed_score is None else f"  {displayed_score:.4g}"
            )
        return lines or {"Labels": "none: an empty list"}

    def _describe_access(self) -> str:
        schema, access = self.schema, self.schema.access
        if access.has_scores and schema.single_label:
            return f"{access}; for a content filter with one score, pass --goal below:S"
        if (
            access.has_scores
            and access.max_labels
            and schema.has_fixed_labels
            and schema.kind is not OutputKind.MULTI_LABEL
        ):
            return f"{access}; if these are all the classes, pass --access scores"
        return str(access)

    def _describe_noise_sensitivity(self) -> str:
        for noise_level, response in zip(NOISE_LEVELS, self.responses[REPEAT_COUNT:], strict=True):
            if not self.schema.are_responses_equivalent(self.responses[0], response):
                return f"random noise of {noise_level}/{MAX_LEVEL} changed the response"
        return f"random noise of {NOISE_LEVELS[-1]}/{MAX_LEVEL} did not change the response"

    def _describe_usable_attacks(self) -> dict[str, str]:
        try:
            inferred_goal = choose_default_goal(
                self.schema,
                is_multi_label_service=self.victim.info.is_multi_label and self.victim.info.is_remote,
                is_content_filter=self.victim.info.is_content_filter,
            )
        except UsageError as error:
            return {"Goal": str(error)}
        lines = {}
        for goal, norm in itertools.product((inferred_goal, GoalSpec("targeted")), NORMS):
            ball = Ball.from_options(norm, None, is_quantized=True)
            threat = ThreatModel(ball, self.schema.access, goal, self.pixel_format, is_stochastic=self.is_stochastic)
            attack_names = [name for name in ATTACKS if make_attack(name).refusal(threat) is None]
            lines[f"{goal}, {norm}"] = ", ".join(attack_names) or "no attack"
        return lines


def check_victim(victim: Victim, source: ImageSource, pixel_format: PixelFormat, options: VictimOptions) -> CheckResult:
    """Query `victim` with `source`, noisy copies of it and schema probes.

    The first error is raised, because diagnosing errors is the purpose of the check.
    """
    preprocessed_image = PreprocessedImage.from_source(source, victim, pixel_format, None)
    send_times: list[float] = []
    latencies: list[float] = []

    def record_send_time(_: int) -> None:
        send_times.append(time.perf_counter())

    sender = RetryingSender(victim, record_send_time, options.rate, threading.Event(), _MAX_ATTEMPTS)

    def query_image(image: Array) -> Response:
        (result,) = sender.send_batch(np.stack(preprocessed_image.to_victim_inputs(image[None])))
        if not isinstance(result, Response):
            raise result
        latencies.append(time.perf_counter() - send_times[-1])
        return result

    def try_query_image(image: Array) -> Response | None:
        with contextlib.suppress(VictimError):
            return query_image(image)
        return None

    rng = np.random.default_rng(0)
    images = [preprocessed_image.clean_image] * REPEAT_COUNT + [
        _add_noise(preprocessed_image.clean_image, noise_level, rng) for noise_level in NOISE_LEVELS
    ]
    responses = [query_image(image) for image in images]
    clean_responses, hints = [CleanResponse(response) for response in responses], victim.get_schema_hints(options)
    schema = infer_schema(
        clean_responses,
        [
            try_query_image(image)
            for image in create_probe_images(preprocessed_image.clean_image, clean_responses, hints)
        ],
        hints,
    )
    is_stochastic = not all(
        schema.are_responses_equivalent(responses[0], response) for response in responses[1:REPEAT_COUNT]
    )
    return CheckResult(
        victim,
        pixel_format,
        preprocessed_image.clean_image.shape,
        responses,
        latencies,
        len(send_times),
        schema,
        is_stochastic,
    )


def _add_noise(image: Array, noise_level: int, rng: np.random.Generator) -> Array:
    return to_uint8(to_unit_range(image) + rng.choice((-noise_level, noise_level), image.shape) / MAX_LEVEL)
