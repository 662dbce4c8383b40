import io

import numpy as np
import pytest
from PIL import Image

from blindprobe.threat.pixel_format import decode_image
from blindprobe.threat.png import encode_png


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 3), (7, 1, 3), (13, 37, 1), (300, 224, 3)])
def test_encoded_png_decodes_to_same_pixels(shape):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)[::-1, :, ::-1]
    content = encode_png(image)
    Image.open(io.BytesIO(content)).verify()  # verifies the chunk checksums
    np.testing.assert_array_equal(decode_image(content), image)
