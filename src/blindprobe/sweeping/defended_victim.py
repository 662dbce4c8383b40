"""A victim wrapped in a defense."""

import threading
from collections import Counter
from dataclasses import replace

import numpy as np

from blindprobe.arrays import Array, to_uint8, to_unit_range
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema
from blindprobe.seeding import create_rng, hash_image
from blindprobe.sweeping.defenses import Defense, GaussianNoise, JpegCompression
from blindprobe.threat.pixel_format import PixelFormat, decode_image
from blindprobe.victims.base import Victim, VictimWrapper


class NoiseSource:
    """Gaussian noise that is seeded by the image and its query index, so it does not depend on the query order."""

    def __init__(self, sigma: float, seed: int) -> None:
        self._sigma, self._seed = sigma, seed
        self._lock = threading.Lock()
        self.query_counts: Counter[bytes] = Counter()  # number of queries so far, by image digest

    def add_noise(self, image: Array) -> Array:
        """Return a noisy copy of `image`, in the same pixel format. `sigma` is for pixels in [0, 1]."""
        digest = hash_image(image)
        with self._lock:
            query_index = self.query_counts[digest]
            self.query_counts[digest] += 1
        noisy_image = create_rng(self._seed, "noise", digest.hex(), query_index).standard_normal(
            image.shape, np.float32
        )
        noisy_image *= self._sigma
        noisy_image += to_unit_range(image)
        return to_uint8(noisy_image) if image.dtype == np.uint8 else noisy_image.clip(0, 1)


class DefendedVictim(VictimWrapper):
    """Applies `defense` to the inputs or responses of the victim `inner_victim`."""

    def __init__(self, inner: Victim, defense: Defense, schema: ResponseSchema, seed: int) -> None:
        self.defense = defense
        self.schema = schema  # response schema of `inner_victim`, before the defense is applied
        self.noise_source = NoiseSource(defense.sigma, seed) if isinstance(defense, GaussianNoise) else None
        info = replace(
            inner.info,
            description=f"{inner.info.description} (defence={defense})",
            score_scale=defense.get_score_scale(schema) or inner.info.score_scale,
            has_gradients=False,
            has_added_noise=self.noise_source is not None,
            is_picklable=inner.info.is_picklable and self.noise_source is None,
        )
        super().__init__(inner, info)

    def query_images(self, images: Array) -> list[Response | VictimError]:
        if self.noise_source is not None:
            images = np.stack([self.noise_source.add_noise(image) for image in images])
        elif isinstance(self.defense, JpegCompression) and self.info.is_remote:
            # For a local victim, the engine has already compressed the images.
            jpeg_format = PixelFormat(jpeg_quality=self.defense.quality)
            images = np.stack([decode_image(jpeg_format.encode_image(image)) for image in images])
        return [
            self.transform_response(item) if isinstance(item, Response) else item
            for item in self.inner_victim.query_images(images)
        ]

    def transform_response(self, response: Response) -> Response | VictimError:
        """Apply the defense to a `response` of `inner_victim`. A decoding error is returned, not raised."""
        try:
            return self.defense.transform_response(response, self.schema)
        except VictimError as error:
            return error

    def close(self) -> None:
        """Do not close `inner_victim`, since all configurations of the sweep share it."""
