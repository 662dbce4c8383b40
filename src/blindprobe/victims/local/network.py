"""A local network as a victim: normalises images, runs them and parses the scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from blindprobe.arrays import Array
from blindprobe.errors import VictimError
from blindprobe.options.model import ModelOptions
from blindprobe.responses.response import Response
from blindprobe.victims.base import Victim, VictimInfo
from blindprobe.victims.batch_output import parse_batch_output
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.local.fingerprint import compute_fingerprint, hash_stable_entries
from blindprobe.victims.local.model_spec import ModelSpec, create_probe_frames
from blindprobe.victims.local.random_state import preserve_random_state
from blindprobe.victims.local.runtime import Runtime, describe_inference_error
from blindprobe.victims.normalization import Normalization, Transform, TransformNormalization


@dataclass(kw_only=True, eq=False)
class NetworkVictim(Victim):
    spec: ModelSpec
    runtime: Runtime

    @classmethod
    def from_runtime(
        cls, description: str, spec: ModelSpec, runtime: Runtime, options: ModelOptions, notices: list[str]
    ) -> NetworkVictim:
        runtime.concurrency = options.workers or runtime.concurrency
        runtime.configure_batch_size(spec)
        preprocessing = f"{spec.geometry}; {spec.normalization}"
        is_affine = isinstance(spec.normalization, Normalization)
        info = VictimInfo(
            description=description,
            identity=_build_identity(spec),
            notices=[f"Preprocessing: {preprocessing}.", *notices],
            geometry=spec.geometry,
            class_names=ClassNames(spec.class_names),
            score_scale=spec.score_scale,
            is_multi_label=spec.is_multi_label,
            has_float_input=is_affine and runtime.has_float_input,
            has_gradients=is_affine and runtime.is_torch,
            is_picklable=True,
            is_small=runtime.is_small,
        )
        return cls(
            info=info, batch_size=runtime.batch_size, concurrency=runtime.concurrency, spec=spec, runtime=runtime
        )

    def query_images(self, images: Array) -> Sequence[Response | VictimError]:
        try:
            scores = self.runtime.compute_scores(images, self.spec.normalization)
        except Exception as error:
            raise VictimError(describe_inference_error(images.shape[1:], error)) from error
        if scores.shape[2:] == (1, 1):  # a fully convolutional head
            scores = scores[:, :, 0, 0]
        return parse_batch_output(scores, len(images))

    def move_to_device(self, device: str, core_count: int) -> None:
        if not self.runtime.is_torch:
            self.runtime.concurrency = core_count
        else:
            from blindprobe.victims.local.device_runtime import move_runtime

            self.runtime, _ = move_runtime(self.runtime, device, self.spec)
        self.batch_size, self.concurrency = self.runtime.batch_size, self.runtime.concurrency

    def compute_gradient(self, image: Array, labels: frozenset[str]) -> Array:
        normalization = self.spec.normalization
        assert isinstance(normalization, Normalization)
        gradient = self.runtime.compute_gradient(
            normalization(image[None]), sorted(map(int, labels)), self.info.score_scale
        )
        return normalization.backpropagate_gradient(gradient).reshape(image.shape)


def _build_identity(spec: ModelSpec) -> dict[str, object]:
    """Return the values that must be equal to resume a run. Run directories store these keys."""
    # Format a subclass as `Geometry`, as existing run directories do. Pixel digests detect different frames.
    geometry = Geometry(**asdict(spec.geometry))
    identity = {"weights": spec.weights_hash, "preprocessing": f"{geometry}; {spec.normalization}", **spec.identity}
    code_hash = spec.code_hash
    if isinstance(spec.normalization, TransformNormalization):
        code_hash += _hash_transform_code(spec.normalization.transform, spec)
    return identity | ({"code": code_hash} if code_hash else {})


def _hash_transform_code(transform: Transform, spec: ModelSpec) -> str:
    fingerprints = []
    with preserve_random_state():
        for frame in create_probe_frames(spec.geometry)[:2]:
            spec.normalization(frame[None])
            fingerprints.append(compute_fingerprint(transform))
    return hash_stable_entries(*fingerprints)
