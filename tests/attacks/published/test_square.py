import numpy as np

from blindprobe.attacks.published.square import _sample_window


def test_sample_window_matches_numpy_integers():
    """Released versions used `rng.integers`. A resumed run must draw the same windows to reuse its journal."""
    rng, reference_rng = np.random.default_rng(0), np.random.default_rng(0)
    image = np.zeros((37, 224, 3))
    for window_size in range(1, 37):
        row_slice, column_slice = _sample_window(image, window_size, rng)
        assert (row_slice.start, column_slice.start) == (
            reference_rng.integers(38 - window_size),
            reference_rng.integers(225 - window_size),
        )
        assert image[row_slice, column_slice].shape == (window_size, window_size, 3)
        assert rng.random() == reference_rng.random()
