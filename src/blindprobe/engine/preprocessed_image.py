"""An image after resizing, with its conversions for the attack, the victim and the saved file."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from blindprobe.arrays import Array
from blindprobe.data.dataset import ImageSource
from blindprobe.errors import ImageError
from blindprobe.store.images import write_file
from blindprobe.threat.pixel_format import PixelFormat, decode_image
from blindprobe.victims.base import Victim
from blindprobe.victims.error_redaction import redact_error
from blindprobe.victims.geometry import Geometry


@dataclass(frozen=True, eq=False)
class PreprocessedImage:
    """A resized (H, W, C) image, `frame`, and its crop.

    Attacks perturb only the crop. Saved files contain the full frame, so that they remain adversarial after the user's
    own resize and crop.
    """

    frame: Array
    victim: Victim
    pixel_format: PixelFormat

    @classmethod
    def from_source(
        cls, source: ImageSource, victim: Victim, pixels: PixelFormat, size_reference: PreprocessedImage | None = None
    ) -> PreprocessedImage:
        """Read and resize `source` for `victim`. An initial image is resized to the size of `size_reference`."""
        geometry = victim.info.geometry
        if size_reference is not None and geometry.crop is None:
            height, width, channels = size_reference.frame.shape
            geometry = Geometry((height, width), interpolation=geometry.interpolation, channels=channels)
        try:
            image = source.read()
        except ImageError as error:  # the message may quote an exception from the user's dataset
            raise redact_error(error) from None
        preprocessed_image = cls(pixels.convert_images(geometry.create_frame(image)), victim, pixels)
        victim.check_shape(preprocessed_image.clean_image.shape)
        return preprocessed_image

    @cached_property
    def clean_image(self) -> Array:
        """The unperturbed crop, read-only."""
        crop = self.crop_frame(self.frame)
        # Prevents an attack from modifying the clean image, which is the centre of the eps ball.
        crop.flags.writeable = False
        return crop

    @cached_property
    def clean_input(self) -> Array:
        """The unperturbed crop as the victim receives it."""
        return self.to_victim_inputs(self.clean_image[None])[0]

    def crop_frame(self, frame: Array) -> Array:
        return frame[self.victim.info.geometry.get_crop_window(frame)].copy()

    def insert_into_frame(self, image: Array) -> Array:
        """Return a copy of `frame` whose crop is replaced by `image`."""
        frame = self.frame.copy()
        frame[self.victim.info.geometry.get_crop_window(frame)] = image
        return frame

    def to_victim_inputs(self, images: Array) -> Sequence[Array]:
        """Return the (N, H, W, C) crops `images` as the victim receives them.

        Under JPEG compression, a local victim gets the decoded pixels. A service's adapter does its own encoding.
        """
        if self.pixel_format.jpeg_quality is None or self.victim.info.is_remote:
            return [images[0]] if len(images) == 1 else list(images)  # creating an array iterator is slow
        return [self.crop_frame(decode_image(self.encode_sent_file(image))) for image in images]

    def encode_sent_file(self, image: Array) -> bytes:
        """Return the encoded bytes of the crop `image`: the crop for a service, the full frame for a local victim."""
        return self.pixel_format.encode_image(image if self.victim.info.is_remote else self.insert_into_frame(image))

    @property
    def suffix(self) -> str:
        return ".png" if self.pixel_format.is_quantized else ".npy"

    def save_image(self, image: Array, path: Path) -> None:
        """Save the full frame with the crop `image`: as PNG if pixels are quantised, otherwise as `.npy`."""
        if self.pixel_format.is_quantized:
            write_file(path, PixelFormat().encode_image(self.insert_into_frame(image)))
        else:
            np.save(file := io.BytesIO(), self.insert_into_frame(image))
            write_file(path, file.getvalue())

    def load_image(self, path: Path) -> Array:
        """Return the crop of a file that `save_image` wrote."""
        return self.crop_frame(decode_image(path.read_bytes()) if self.pixel_format.is_quantized else np.load(path))
