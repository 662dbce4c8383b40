"""Oversized input is rejected before it is loaded."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from blindprobe.data import text
from blindprobe.data.loading import load_samples
from blindprobe.errors import UsageError


@pytest.mark.parametrize(
    ("shapes", "expected_message"),
    [
        ({"images": (10**7, 64, 64, 3)}, "limit is 32,000,000,000"),
        ({"images": (2, 8, 8, 3), "labels": (10**10,)}, "limit is 32,000,000,000"),
        ({"images": (1, 16_000, 16_000)}, "250,000,000 pixels"),
        ({"images": (1, 3, 8_000, 8_000)}, "limit is 1,000,000,000"),
        ({"images": (2, 3, 5, 2_000)}, "200 times"),
        ({"images": (10**9, 0, 0, 3)}, "0x0"),
        ({"images": (10**6, 8, 8, 3)}, "truncated"),
    ],
)
def test_oversized_archive_is_rejected_from_array_headers(tmp_path, shapes, expected_message):
    with zipfile.ZipFile(tmp_path / "arrays.npz", "w") as archive:
        for key, shape in shapes.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with pytest.raises(UsageError, match=expected_message):
        load_samples(tmp_path / "arrays.npz")


def test_text_of_unknown_size_is_read_only_up_to_limit(monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1_000)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor), os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        writer.write(bytes(2_000))  # the pipe stays open, so an unbounded read would block
        with pytest.raises(UsageError, match="limit of 1,000 bytes"):
            text.read_lines(Path(f"/dev/fd/{read_descriptor}"))
