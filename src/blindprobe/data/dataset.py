"""Samples and datasets. Pixels are loaded lazily, so memory use does not grow with the size of the dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

# Receives user-facing messages about how the input is interpreted and which files are skipped.
NoticeCallback = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class ImageSource:
    """A named image that is decoded on demand."""

    name: str  # the image's path or index in the input; unique among the samples of a run
    read: Callable[[], Image.Image]  # returns 8-bit RGB with the EXIF orientation applied; raises `ImageError`


@dataclass(frozen=True, slots=True)
class Sample:
    """One image to audit, with its labels as they appear in the input."""

    source: ImageSource
    true_labels: tuple[str, ...] = ()  # if empty, the victim's clean prediction serves as the true label
    target_labels: tuple[str, ...] = ()
    initial_source: ImageSource | None = None  # the initial image of a targeted attack
    is_negative: bool = False  # the label is an all-zero vector or an empty list, so `true_labels` is empty
    is_multi_hot: bool = False  # a label vector or list of this dataset has several classes

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def seed_key(self) -> str:
        """The key of this image's random streams: `name` with platform-independent path separators."""
        return self.name.replace("\\", "/").removeprefix("./")


@dataclass(frozen=True, slots=True)
class Dataset:
    samples: list[Sample]
    # The name of each class index. Set if the labels are indices and the input defines class names.
    class_names: tuple[str, ...] = ()
    # The class directory names, in torchvision's ImageFolder order. Set if directory names are the labels.
    class_directories: tuple[str, ...] = ()
    has_splits: bool = False  # the input defines splits, and `samples` contains only the selected split

    @property
    def has_labels(self) -> bool:
        return any(sample.true_labels for sample in self.samples)

    def with_class_names(self, names: Sequence[str]) -> Dataset:
        """Return a copy with `class_names` set if all true labels are indices into `names`, and otherwise `self`."""
        indices = {str(index) for index in range(len(names))}
        has_index_labels = self.has_labels and all(indices.issuperset(sample.true_labels) for sample in self.samples)
        return replace(self, class_names=tuple(names)) if has_index_labels else self
