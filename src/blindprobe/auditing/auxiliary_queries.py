"""Queries outside any attack: clean queries, and up to `PROBE_BUDGET` probes of the victim."""

from collections.abc import Sequence

from blindprobe.arrays import Array
from blindprobe.engine.accounting import PROBE_BUDGET, QueryCounter, unwrap_responses
from blindprobe.engine.journal import Journal
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import WAIT_FOR_RESPONSES, Query, QueryCoroutine
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.seeding import hash_image
from blindprobe.store.run_store import RunStore


class AuxiliaryQueries:
    def __init__(self, store: RunStore, counter: QueryCounter) -> None:
        self._store, self._counter = store, counter
        self._pending_digests: set[bytes] = set()
        self._failures: dict[bytes, VictimError] = {}
        self._remaining_probe_count = PROBE_BUDGET
        self.probe_history: list[tuple[Array, Response]] = []  # each unbatched probe, with its response

    def query_clean_image(
        self, preprocessed_image: PreprocessedImage, repeat_count: int = 1
    ) -> QueryCoroutine[list[Response]]:
        """Return `repeat_count` unbatched responses to the unperturbed image.

        They are journalled by pixel digest, so identical images are queried only once.
        """
        image = preprocessed_image.clean_input
        digest = hash_image(image)
        while digest in self._pending_digests:  # another job is querying the same image, such as a common initial image
            yield WAIT_FOR_RESPONSES
        if digest in self._failures:
            raise self._failures[digest]
        self._pending_digests.add(digest)
        results = yield from Journal(self._store, digest.hex()).query_images(
            [image] * repeat_count, [digest] * repeat_count, is_unbatched=True
        )
        self._pending_digests.remove(digest)
        try:
            return unwrap_responses(results)
        except VictimError as error:
            self._failures[digest] = error
            raise

    def discard_clean_responses(self, preprocessed_image: PreprocessedImage) -> None:
        """Delete the journalled responses of a clean query that turned out to be invalid."""
        self._store.delete_responses(hash_image(preprocessed_image.clean_input).hex())

    def count_available_probes(self) -> int:
        return int(max(min(self._remaining_probe_count, self._counter.remaining_query_count), 0))

    def send_required_probe(self, image: Array) -> QueryCoroutine[Response]:
        """Return a live response to `image`, even past the probe budget. Raise `VictimError` if there is none."""
        if self._counter.remaining_query_count < 1:
            raise VictimError(f"cannot send a probe query: the cap of {self._counter.cap:,} queries is exhausted")
        self._remaining_probe_count -= 1
        (response,) = yield from query_image_unbatched(image, 1)
        return response

    def send_probes(
        self, images: Sequence[Array], *, is_unbatched: bool = True
    ) -> QueryCoroutine[list[Response | None]]:
        """Return live responses to `images`, charged to the probe budget.

        An entry is None if its query failed or the probe budget did not cover it.
        """
        sent_images = images[: self.count_available_probes()]
        self._remaining_probe_count -= len(sent_images)
        results = (yield Query(sent_images, is_unbatched, is_repeat=True)) if sent_images else []
        responses = [result if isinstance(result, Response) else None for result in results]
        if is_unbatched:
            self.probe_history += [
                (image, response) for image, response in zip(sent_images, responses, strict=True) if response
            ]
        return responses + [None] * (len(images) - len(sent_images))


def query_image_unbatched(image: Array, query_count: int) -> QueryCoroutine[list[Response]]:
    """Return `query_count` live responses to `image`, for a clean-image check or a verification outside a trial."""
    return unwrap_responses((yield Query([image] * query_count, is_unbatched=True, is_repeat=True)))
