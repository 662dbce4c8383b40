"""Recover logits from a network's scores, so that gradients do not vanish where the network is confident."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_MIN_PROBABILITY = 1e-30  # lower bound on a probability p, so that the gradient 1/p of log p is finite in float32


@dataclass(frozen=True)
class Logits:
    """Float64 logits of shape (N, classes), on the CPU. A single score is expanded to two classes, as class 1."""

    logits: Any
    is_multiclass: bool

    @property
    def log_odds(self) -> Any:
        """The log-odds of each class, of shape (N, classes)."""
        if not self.is_multiclass:
            return self.logits
        top_class = self.logits.argmax(1, keepdim=True)
        # 1 - p underflows for the top class, so its log-odds are computed from the logsumexp of the other logits.
        masked_logits = self.logits.scatter(1, top_class, -torch.inf)
        log_probabilities = masked_logits - self.logits.logsumexp(1, keepdim=True)
        top_log_odds = self.logits.gather(1, top_class) - masked_logits.logsumexp(1, keepdim=True)
        return (log_probabilities - torch.log1p(-log_probabilities.exp())).scatter(1, top_class, top_log_odds)


@dataclass(frozen=True)
class ScoreFormat:
    """The scale of a network's scores, and whether they are independent (multi-label) or sum to 1."""

    score_range: tuple[float, float] | None = None  # the scores for the probabilities 0 and 1; None for logits
    has_independent_scores: bool = False

    def run_module(self, module: Callable[[Any], Any], inputs: Any) -> tuple[Any, Logits]:
        """Run `module` on `inputs`. Return its scores, of shape (N, outputs), and the corresponding logits."""
        recorder = _ActivationRecorder()
        with contextlib.nullcontext() if self.score_range is None else recorder:
            output = module(inputs)
        scores = output.reshape(len(inputs), -1).cpu()
        if self.score_range is None:
            return scores, _make_logits(scores.double(), is_multiclass=not self.has_independent_scores)
        lower_bound, upper_bound = self.score_range
        probabilities = (scores.double() - lower_bound) / (upper_bound - lower_bound)
        if recorder.is_output_equal(probabilities):
            return scores, _make_logits(
                recorder.activation_input.reshape(scores.shape).cpu().double(),
                is_multiclass=recorder.activation_name == "softmax",
            )
        log_probabilities = probabilities.clamp_min(_MIN_PROBABILITY).log()
        if self.has_independent_scores or scores.shape[1] == 1:
            return scores, _make_logits(
                log_probabilities - (1 - probabilities).clamp_min(_MIN_PROBABILITY).log(), is_multiclass=False
            )
        return scores, Logits(log_probabilities, is_multiclass=True)


def _make_logits(logits: Any, *, is_multiclass: bool) -> Logits:
    """Wrap `logits`. A single column becomes class 1 of a binary classifier, whose class 0 has the logit 0."""
    if logits.shape[1] > 1:
        return Logits(logits, is_multiclass)
    return Logits(torch.cat([torch.zeros_like(logits), logits], 1), is_multiclass=True)


class _ActivationRecorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records a network's last softmax or sigmoid. A float32 sigmoid saturates, with zero gradient, from logit 17."""

    activation_name = ""
    activation_input: Any = None
    activation_output: Any = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in ("softmax", "sigmoid") and args:
            self.activation_name, self.activation_input, self.activation_output = name, args[0], result
        return result

    def is_output_equal(self, probabilities: Any) -> bool:
        """Return whether the recorded activation produced `probabilities`."""
        if self.activation_output is None or self.activation_output.numel() != probabilities.numel():
            return False
        return bool(torch.allclose(self.activation_output.reshape(probabilities.shape).cpu().double(), probabilities))
