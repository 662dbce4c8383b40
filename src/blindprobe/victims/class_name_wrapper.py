"""Apply the class names from `--classes` or the dataset to a victim."""

from dataclasses import replace
from functools import cached_property

from blindprobe.arrays import Array
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response, get_index_labels
from blindprobe.victims.base import Victim, VictimWrapper
from blindprobe.victims.class_names import ClassNames


class ClassNameWrapper(VictimWrapper):
    """Gives each class one label, whether `inner_victim` responds with scores, class indices or class names."""

    def __init__(self, inner: Victim, class_names: ClassNames) -> None:
        super().__init__(inner, replace(inner.info, class_names=class_names))
        self._class_names = class_names

    def query_images(self, images: Array) -> list[Response | VictimError]:
        return [
            self._apply_class_names(item) if isinstance(item, Response) else item
            for item in self.inner_victim.query_images(images)
        ]

    def _apply_class_names(self, response: Response) -> Response | VictimError:
        if response.labels is not None:
            try:
                return replace(response, labels=tuple(map(self._class_names.normalize_label, response.labels)))
            except VictimError as error:
                return error
        assert response.scores is not None
        if (class_count := max(len(response.scores), 2)) != len(self._class_names):
            if self._class_names.is_from_dataset:
                return VictimError(
                    f"the dataset has {len(self._class_names)} classes, but the model has {class_count}; name all of "
                    "the model's classes with --classes, for example with its training directory"
                )
            return VictimError(f"--classes has {len(self._class_names)} names, but the model has {class_count} classes")
        if not self._has_index_labels:
            return VictimError(
                f"--classes must name the model's classes 0 to {class_count - 1}; list the names in order"
            )
        return response

    @cached_property
    def _has_index_labels(self) -> bool:
        return set(self._class_names.aliases) == set(get_index_labels(len(self._class_names)))
