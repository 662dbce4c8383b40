"""A journal of responses on disk, so that a resumed run does not pay for any of them twice.

A resumed trial restarts from its first query, and gets the stored response for every image that it had queried before.
If the search diverges, for example because another CPU rounds differently, it queries other images and continues live.
Stored responses that it does not use are not charged to its budget.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from blindprobe.arrays import Array
from blindprobe.engine.scheduler import Query, QueryCoroutine, QueryResult
from blindprobe.responses.response import Response
from blindprobe.seeding import derive_key
from blindprobe.store.run_store import RunStore


def derive_trial_key(image_name: str, attack: str, is_unbatched: bool, *, is_reverification: bool) -> str:
    """Return a trial's journal key. It changes once batch dependence is detected, to discard batched responses."""
    return derive_key(image_name, attack, "alone" if is_unbatched else is_reverification)


class QueryChannel:
    """Forwards a trial's queries to the scheduler, without storing the responses."""

    unused_response_count = 0  # journalled responses that have not been replayed yet
    is_direct = True  # `query_images` only passes its images to this process's scheduler

    def query_images(
        self, images: Sequence[Array], digests: Sequence[bytes] | None, *, is_unbatched: bool
    ) -> QueryCoroutine[list[QueryResult]]:
        """Return a response or an error for each of `images`.

        `digests` identifies the images in a journal; None forces live responses. With `is_unbatched`, each image is
        sent in a separate call.
        """
        if not images:
            return []
        return (yield Query(images, is_unbatched, is_repeat=digests is None))


class Journal(QueryChannel):
    """A channel that replays the responses stored under `key`, and stores each new response as it arrives."""

    is_direct = False

    def __init__(self, store: RunStore, key: str) -> None:
        self._store, self._key = store, key
        # The responses' sequence numbers, by image digest
        self._unused_sequence_numbers: dict[bytes, deque[int]] = defaultdict(deque)
        self._next_sequence_number = 0
        for sequence_number, digest in store.list_response_digests(key):
            self._unused_sequence_numbers[digest].append(sequence_number)
            self._next_sequence_number = sequence_number + 1
            self.unused_response_count += 1

    def query_images(
        self, images: Sequence[Array], digests: Sequence[bytes] | None, *, is_unbatched: bool
    ) -> QueryCoroutine[list[QueryResult]]:
        if digests is None:
            return (yield from super().query_images(images, None, is_unbatched=is_unbatched))
        results: dict[int, QueryResult] = {}
        for index, digest in enumerate(digests):
            if self._unused_sequence_numbers.get(digest):
                results[index] = self._store.load_response(self._key, self._unused_sequence_numbers[digest].popleft())
                self.unused_response_count -= 1
        missing_indices = [index for index in range(len(images)) if index not in results]
        first_sequence_number = self._next_sequence_number
        self._next_sequence_number += len(missing_indices)

        def save_response(response_index: int, response: Response) -> None:
            self._store.save_response(
                self._key, first_sequence_number + response_index, digests[missing_indices[response_index]], response
            )

        if missing_indices:
            is_repeat = all(digests[index] in self._unused_sequence_numbers for index in missing_indices)
            live_results = yield Query(
                [images[index] for index in missing_indices], is_unbatched, save_response, is_repeat=is_repeat
            )
            results.update(zip(missing_indices, live_results, strict=True))
        return [results[index] for index in range(len(images))]
