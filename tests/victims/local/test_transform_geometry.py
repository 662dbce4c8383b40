import numpy as np
import pytest
import torch
import transformers
from PIL import ImageOps
from support.victim_helpers import make_noise_image, open_test_victim, query_preprocessed_scores
from torchvision.transforms import CenterCrop, Compose, Normalize, RandomHorizontalFlip, Resize, ToTensor

from blindprobe.victims.local.hf_preprocessing import infer_hf_preprocessing

pytestmark = pytest.mark.slow


class GradientMagnitude(torch.nn.Module):
    def forward(self, images):
        return images.diff(dim=3).abs().mean(dim=(2, 3))


def crop_corner(image):
    return image.crop((0, 0, 40, 40))


@pytest.mark.parametrize("image_size", [(901, 703), (21, 30)])
@pytest.mark.parametrize(
    ("transform_steps", "expected_crop"),
    [
        ([CenterCrop((24, 40)), ToTensor(), Normalize(0.4, 0.2)], (24, 40)),
        ([ToTensor(), CenterCrop(600)], (600, 600)),
        ([CenterCrop(48), Resize(16), ToTensor()], (48, 48)),
        ([CenterCrop(32), ImageOps.equalize, ToTensor()], (32, 32)),
        ([ToTensor(), Normalize(0.4, 0.2), CenterCrop(32)], None),  # pads after normalisation, so not with black
        ([crop_corner, ToTensor()], None),
        ([crop_corner, Resize(224), ToTensor()], None),
        ([ToTensor()], None),
    ],
)
def test_transform_that_depends_on_resolution_receives_the_original_pixels(transform_steps, expected_crop, image_size):
    transform, image = Compose(transform_steps), make_noise_image(*image_size)
    victim = open_test_victim(GradientMagnitude(), transform=transform, in_torch=True)
    expected_scores = GradientMagnitude()(transform(image)[None])[0].numpy()
    np.testing.assert_allclose(query_preprocessed_scores(victim, image), expected_scores, atol=1e-5)
    assert victim.info.geometry.crop == expected_crop
    assert "keep the original size" in victim.info.notices[0]


@pytest.mark.parametrize(
    ("transform_steps", "expected_shape"),
    [
        ([lambda image: image.resize((32, 32)), ToTensor()], (256, 512, 3)),
        ([Resize(32), RandomHorizontalFlip(), ToTensor()], (32, 64, 3)),
    ],
)
def test_large_images_are_downscaled_for_a_transform_that_resizes(transform_steps, expected_shape):
    victim = open_test_victim(GradientMagnitude(), transform=Compose(transform_steps), in_torch=True)
    assert victim.info.geometry.create_frame(make_noise_image(1200, 600)).shape == expected_shape


def test_image_processor_that_only_crops_receives_the_original_pixels():
    processor = transformers.BitImageProcessor(do_resize=False, crop_size={"height": 32, "width": 32})
    geometry, normalization = infer_hf_preprocessing(processor, 3)
    frame = geometry.create_frame(make_noise_image(903, 701))
    expected_pixels = processor(make_noise_image(903, 701), return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(normalization(frame[geometry.get_crop_window(frame)][None]), expected_pixels, atol=1e-4)
    assert geometry.size == (32, 32)
