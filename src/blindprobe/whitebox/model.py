"""White-box access to a local model: batched scores and input gradients."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.devices import CPU_DEVICE, is_out_of_memory
from blindprobe.errors import NoGradientsError, summarize_error
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.victims.local.model_spec import create_probe_frames
from blindprobe.victims.local.network import NetworkVictim
from blindprobe.victims.local.onnx_runtime import OnnxRuntime
from blindprobe.victims.local.torch_runtime import TorchRuntime
from blindprobe.victims.normalization import Normalization
from blindprobe.whitebox.apgd import Evaluation
from blindprobe.whitebox.logits import ScoreFormat
from blindprobe.whitebox.loss import Loss
from blindprobe.whitebox.memory_limit import limit_activation_memory

# Upper bounds on the total pixel count and the image count of a batch. Larger batches exceed a CPU's cache and are no
# faster.
_MAX_CPU_BATCH_PIXELS, _MAX_GPU_BATCH_PIXELS = 2**14, 2**20
_MAX_CPU_BATCH_SIZE, _MAX_GPU_BATCH_SIZE = 16, 64
_LARGE_INPUT_PIXELS = 512**2  # above this pixel count, `limit_activation_memory` applies on a CPU
# The maximum difference between the scores in torch and the victim's, as a fraction of the largest score. Float16 and
# quantised ONNX files approach it.
_CONVERSION_TOLERANCE = 0.02
# The maximum difference between unbatched and batched scores, as a fraction of the largest score.
_BATCHING_TOLERANCE = 1e-3
_PROBE_LOSS = Loss(RankingObjective(promoted_classes=np.array([0]), demoted_classes=np.array([1])))


class WhiteBoxModel:
    """Pads every batch to `batch_size`, since torch selects kernels by batch size and they round differently."""

    def __init__(
        self, victim: NetworkVictim, score_format: ScoreFormat, image_size: tuple[int, int] | None = None
    ) -> None:
        """Raise `NoGradientsError` if gradients are unavailable, or the scores in torch differ from the victim's.

        `image_size` is the (height, width) of an audited image, at which a model without a stated size is probed.
        """
        if not isinstance(victim.spec.normalization, Normalization):
            raise NoGradientsError("the model's own transform has no gradient")
        self._victim, self._normalization = victim, victim.spec.normalization
        self._score_format = score_format
        geometry = victim.info.geometry
        if geometry.resize is None and geometry.crop is None and image_size is not None:
            geometry = replace(geometry, resize=image_size)
        probe_images = [frame[geometry.get_crop_window(frame)] for frame in create_probe_frames(geometry)[:2]]
        # Add a per-pixel noise image: on smooth images, a torch conversion that samples the wrong pixels still returns
        # the expected scores.
        probe_images.append(
            np.random.default_rng(0).integers(MAX_LEVEL + 1, size=probe_images[0].shape, dtype=np.uint8)
        )
        if isinstance(victim.runtime, OnnxRuntime) and math.prod(probe_images[0].shape[:2]) > _LARGE_INPUT_PIXELS:
            # Free memory for torch, since the session now only confirms adversarial examples.
            victim.runtime.sessions.enable_low_memory_mode()
        try:
            expected_scores = np.stack([self.query_victim(probe_image) for probe_image in probe_images])
            self._runtime = _to_torch_runtime(victim)
            self.batch_size = self._min_batch_size = _get_min_batch_size(victim)
            unbatched_scores = np.stack([self._compute_scores([probe_image])[0] for probe_image in probe_images])
        except NoGradientsError:
            raise
        except Exception as error:  # the user's model may raise any exception type
            raise NoGradientsError(f"the model's gradient could not be computed ({summarize_error(error)})") from error
        if not _are_scores_close(unbatched_scores, expected_scores, _CONVERSION_TOLERANCE):
            raise NoGradientsError("the model's scores differ in torch, where its gradients are computed")
        self._increase_batch_size(probe_images, unbatched_scores)

    def query_victim(self, image: Array) -> Array:
        """Return the scores of `image` from the victim's own runtime, which need not be torch."""
        return self._victim.runtime.compute_scores(image[None], self._normalization).ravel()

    def evaluate_requests(self, requests: Sequence[tuple[Array, Loss]]) -> list[Evaluation]:
        """Evaluate (image, loss) `requests` of one image shape. An out-of-memory error halves `batch_size`."""
        evaluations: list[Evaluation] = []
        while pending_requests := requests[len(evaluations) :]:
            try:
                evaluations += self._evaluate_batch(pending_requests[: self.batch_size])
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.batch_size == self._min_batch_size:
                    raise
                self.batch_size = max(self.batch_size // 2, self._min_batch_size)
        return evaluations

    def _evaluate_batch(self, requests: Sequence[tuple[Array, Loss]]) -> list[Evaluation]:
        images = [image for image, _ in requests]
        batch = np.stack(images + images[:1] * (self.batch_size - len(images)))
        is_large_input = self._runtime.device == CPU_DEVICE and math.prod(batch.shape[:3]) > _LARGE_INPUT_PIXELS
        memory_limit = limit_activation_memory() if is_large_input else contextlib.nullcontext()
        with self._runtime.use_eval_mode(), torch.enable_grad(), memory_limit:
            inputs = torch.from_numpy(self._normalization(batch)).to(self._runtime.device).requires_grad_()
            scores, recovered_logits = self._score_format.run_module(self._runtime.module, inputs.clone())
            logits = recovered_logits.log_odds if requests[0][1].uses_log_odds else recovered_logits.logits
            if not logits.requires_grad:
                raise NoGradientsError("the model's gradients are masked, since it detaches its scores")
            logit_rows = logits.detach().numpy()
            losses, logit_gradients = np.zeros(len(logit_rows)), np.zeros_like(logit_rows)
            for index, (_, loss) in enumerate(requests):
                losses[index], logit_gradients[index] = loss(logit_rows[index])
            gradient_weighted_sum = (logits * torch.from_numpy(logit_gradients)).sum()
            (gradients,) = torch.autograd.grad(gradient_weighted_sum, inputs, materialize_grads=True)
        finite_gradient_mask = gradients.isfinite().flatten(1).all(1).tolist()
        pixel_gradients = self._normalization.backpropagate_gradient(gradients.nan_to_num(0, 0, 0).cpu().numpy())
        evaluations = map(
            Evaluation,
            scores.detach().numpy().copy(),
            logit_rows,
            losses,
            pixel_gradients,
            finite_gradient_mask,
            strict=True,
        )
        return list(evaluations)[: len(requests)]

    def _compute_scores(self, images: list[Array]) -> Array:
        return np.stack(
            [evaluation.scores for evaluation in self.evaluate_requests([(image, _PROBE_LOSS) for image in images])]
        )

    def _increase_batch_size(self, probe_images: list[Array], unbatched_scores: Array) -> None:
        """Enable batching only if it preserves the scores: some models assume one image, or mix a batch's images."""
        input_size = self._victim.info.geometry.size
        if input_size is None:
            return
        is_on_cpu = self._runtime.device == CPU_DEVICE
        max_pixels, max_batch_size = (
            (_MAX_CPU_BATCH_PIXELS, _MAX_CPU_BATCH_SIZE) if is_on_cpu else (_MAX_GPU_BATCH_PIXELS, _MAX_GPU_BATCH_SIZE)
        )
        batch_size = min(max_pixels // math.prod(input_size), max_batch_size)
        if batch_size <= self._min_batch_size:
            return
        self.batch_size = batch_size
        with contextlib.suppress(Exception):
            if _are_scores_close(self._compute_scores(probe_images[:2]), unbatched_scores[:2], _BATCHING_TOLERANCE):
                return
        self.batch_size = self._min_batch_size


def _to_torch_runtime(victim: NetworkVictim) -> TorchRuntime:
    runtime = victim.runtime
    if isinstance(runtime, OnnxRuntime) and runtime.load_torch_runtime is None:
        from blindprobe.whitebox.onnx_graph import OnnxGraph

        return TorchRuntime(OnnxGraph(runtime.sessions.path, runtime.input_name, runtime.output_name))
    if isinstance(runtime, OnnxRuntime) and runtime.load_torch_runtime is not None:
        runtime = runtime.load_torch_runtime()
    assert isinstance(runtime, TorchRuntime)
    return runtime


def _get_min_batch_size(victim: NetworkVictim) -> int:
    return (victim.runtime.input_shape[0] or 1) if isinstance(victim.runtime, OnnxRuntime) else 1


def _are_scores_close(actual_scores: Array, expected_scores: Array, relative_tolerance: float) -> bool:
    if actual_scores.shape != expected_scores.shape:
        return False
    max_magnitude = np.abs(expected_scores[np.isfinite(expected_scores)]).max(initial=0)
    return bool(np.allclose(actual_scores, expected_scores, rtol=0, atol=relative_tolerance * max_magnitude))
