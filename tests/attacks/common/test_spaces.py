import numpy as np
import pytest
from scipy.fft import dctn

from blindprobe.attacks.common.spaces import SPACES, make_space

SHAPES = [(8, 8, 3), (13, 37, 3), (20, 12, 1), (1, 1, 3), (1, 1, 1)]


def build_matrix(space):
    return space.expand_coefficients(np.eye(space.size, dtype=np.float32)).reshape(space.size, -1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dct_space_rows_are_orthonormal(shape):
    basis_vectors = build_matrix(make_space("dct", shape, None, 0))
    np.testing.assert_allclose(basis_vectors @ basis_vectors.T, np.eye(len(basis_vectors)), atol=1e-5)


@pytest.mark.parametrize(
    ("image_size", "dimension", "frequency_limit"), [(224, 1500, 28), (224, 2000, 28), (299, 4000, 38), (224, 2353, 35)]
)
def test_dct_space_spans_the_published_low_frequency_corner(image_size, dimension, frequency_limit):
    space = make_space("dct", (image_size, image_size, 3), dimension, 0)
    coefficients = np.random.default_rng(0).uniform(1, 2, dimension).astype(np.float32)
    spectrum = dctn(space.expand_coefficients(coefficients), axes=(0, 1), norm="ortho")
    is_nonzero = np.abs(spectrum) > 1e-3
    np.testing.assert_allclose(np.sort(spectrum[is_nonzero]), np.sort(coefficients), atol=1e-4)
    assert frequency_limit - 7 <= np.argwhere(is_nonzero)[:, :2].max() < frequency_limit


def test_default_size_matches_the_papers_at_224_px():
    sizes = {space_name: make_space(space_name, (224, 224, 3), None, 0).size for space_name in SPACES}
    assert sizes == {"pixels": 150_528, "tiles": 7500, "dct": 1500, "gaussian": 1500}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("space_name", SPACES)
def test_compress_get_row_and_expand_use_the_same_matrix(space_name, shape):
    space = make_space(space_name, shape, None, 0)
    image, basis_vectors = np.random.default_rng(0).random(shape, dtype=np.float32), build_matrix(space)
    assert basis_vectors.dtype == space.compress_image(image).dtype == np.float32
    np.testing.assert_allclose(space.compress_image(image), basis_vectors @ image.ravel(), atol=1e-4)
    np.testing.assert_allclose(space.get_row(space.size - 1).ravel(), basis_vectors[-1], atol=1e-6)


@pytest.mark.parametrize("space_name", SPACES)
def test_sample_noise_has_the_requested_standard_deviation(space_name):
    noise = make_space(space_name, (40, 24, 3), None, 0).sample_noise(np.random.default_rng(0), 20, 0.1)
    assert noise.std() == pytest.approx(0.1, rel=0.05)


def test_gaussian_space_is_normal_uncorrelated_and_spectrally_flat():
    shape = (64, 64, 3)
    basis_vectors = build_matrix(make_space("gaussian", shape, 100, 0))
    scaled_entries = basis_vectors * np.sqrt(basis_vectors.shape[1])
    assert (scaled_entries.mean(), scaled_entries.var(), (scaled_entries**4).mean()) == pytest.approx(
        (0, 1, 3), abs=0.15
    )
    assert np.abs(basis_vectors @ basis_vectors.T - np.eye(100)).max() < 0.05
    energy = dctn(basis_vectors.reshape(-1, *shape), axes=(1, 2), norm="ortho") ** 2
    assert energy[:, :16, :16].sum() / energy.sum() == pytest.approx(1 / 16, rel=0.05)


def test_tiles_are_constant_and_partition_the_image():
    basis_vectors = build_matrix(make_space("tiles", (10, 7, 1), 9, 0))
    assert (np.count_nonzero(basis_vectors, axis=0) == 1).all()
    assert len(basis_vectors) == 9 and len(np.unique(basis_vectors)) == 2


def test_size_is_clamped_to_the_image_size():
    assert [make_space(space_name, (4, 4, 3), 1500, 0).size for space_name in SPACES] == [48] * 4
