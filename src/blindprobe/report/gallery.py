"""Previews of adversarial examples. Their number and size are bounded, so they do not grow with the run."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np
from PIL import Image

from blindprobe.arrays import Array, to_uint8, to_unit_range
from blindprobe.errors import ImageError
from blindprobe.report.api import Results
from blindprobe.report.row_view import RowView
from blindprobe.results.metrics import Metrics
from blindprobe.results.ranking import sort_classes_by_robustness, sort_rows_by_robustness
from blindprobe.store.images import load_saved_image
from blindprobe.store.row import Row, Status
from blindprobe.store.run_store import RunStore
from blindprobe.victims.geometry import Geometry

MAX_EXAMPLE_COUNT = 12
_PREVIEW_SIZE = 288  # length of a preview's longer side, in pixels
_MID_GRAY = 0.5  # pixel value, in [0, 1], that represents a zero perturbation in a preview


@dataclass(frozen=True)
class GalleryExample:
    """The previews of one row, as JPEG data URLs."""

    row_view: RowView
    clean_url: str
    adversarial_url: str
    perturbation_url: str
    magnification: float  # factor by which the perturbation is scaled in its preview


def select_examples(store: RunStore, results: Results) -> list[GalleryExample]:
    """Return up to `MAX_EXAMPLE_COUNT` examples, least robust first, cropped to the victim's input window.

    Black-box successes take precedence over white-box successes and refusals.
    """
    metrics, geometry = results.metrics, Geometry(**results.record.geometry)
    refusals = [row for row in metrics.worst_rows.values() if row.status is Status.ABSTAINED]
    candidates = [*_list_successes_round_robin(metrics), *metrics.white_box_successes, *refusals]
    examples = islice(_load_examples(store, geometry, candidates), MAX_EXAMPLE_COUNT)
    examples_by_image = {example.row_view.row.image: example for example in examples}
    rows = [example.row_view.row for example in examples_by_image.values()]
    return [examples_by_image[row.image] for row in sort_rows_by_robustness(rows, is_minimizing=metrics.is_minimizing)]


def select_featured_example(examples: list[GalleryExample], *, is_minimizing: bool) -> GalleryExample | None:
    """Return the example for the top of the page: the success with the highest clean confidence.

    If `is_minimizing`, or without a black-box success, return the first of `examples`.
    """
    successes = [example for example in examples if example.row_view.row.status is Status.BROKEN]
    if is_minimizing or not successes:
        return next(iter(examples), None)
    return max(successes, key=_get_clean_confidence)


def _get_clean_confidence(example: GalleryExample) -> float:
    return max((score or 0 for _, score in example.row_view.detail.clean_scores), default=0)


def _list_successes_round_robin(metrics: Metrics) -> list[Row]:
    """Return the least robust `broken` row of each class, then the second of each class, and so on."""
    groups = [class_metrics.breaks for _, class_metrics in sort_classes_by_robustness(metrics)]
    groups.append([row for row in metrics.breaks if not (row.label or row.clean_label)])
    sorted_groups = [sort_rows_by_robustness(rows, is_minimizing=metrics.is_minimizing) for rows in groups]
    return [row for row in chain.from_iterable(zip_longest(*sorted_groups)) if row]


def _load_examples(store: RunStore, geometry: Geometry, rows: list[Row]) -> Iterator[GalleryExample]:
    """Yield an example for each of `rows` whose clean and adversarial files load and have the same shape."""
    for row in rows:
        view = RowView(row, store.load_detail(row))
        try:
            clean_image, adversarial_image = (
                load_saved_image(store.directory, file) for file in (row.clean_file, view.file)
            )
        except ImageError:
            continue  # a run directory may be copied without its images
        if clean_image.shape != adversarial_image.shape:
            continue
        clean_image, adversarial_image = (
            image[geometry.get_crop_window(image)] for image in (clean_image, adversarial_image)
        )
        perturbation = to_unit_range(adversarial_image) - to_unit_range(clean_image)
        max_magnitude = float(np.abs(perturbation).max())
        magnification = _MID_GRAY / max_magnitude if max_magnitude else 1.0
        perturbation_url = _encode_preview(_MID_GRAY + magnification * perturbation)
        yield GalleryExample(
            view, _encode_preview(clean_image), _encode_preview(adversarial_image), perturbation_url, magnification
        )


def _encode_preview(pixels: Array) -> str:
    """Return (H, W, C) `pixels` as a data URL. Nearest-neighbor resizing keeps the perturbation visible."""
    image = Image.fromarray(to_uint8(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))
    width, height = (max(1, round(side * _PREVIEW_SIZE / max(image.size))) for side in image.size)
    buffer = io.BytesIO()
    image.resize((width, height), Image.Resampling.NEAREST).save(buffer, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
