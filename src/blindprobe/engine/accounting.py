"""Query accounting.

`QueryCounter.sent_count` counts every image sent to the victim, for any purpose, before it is sent. It never exceeds
the cap.

`TrialCounter.used_query_count`, a row's `queries`, counts the responses that one attack received for one image.
It never exceeds the budget, because the last step is truncated. A verification or a clean-image check counts only if
the attack continues after it. An image whose response from a deterministic victim is cached is neither sent nor counted
again.

`sent_count` therefore exceeds the sum over the rows by exactly these: retries and failed requests, the queries of clean
and initial images, each row's last verification and clean-image check, at most `PROBE_BUDGET` probes of the victim's
properties, the positive control's unconstrained attack if it is needed, and work that is repeated after an interrupt, a
worker failure or denied access.
"""

import math
import threading
from collections.abc import Sequence
from typing import BinaryIO

from blindprobe.arrays import Array
from blindprobe.attacks.problem import AttackLog
from blindprobe.engine.journal import QueryChannel
from blindprobe.engine.scheduler import QueryCoroutine, QueryResult
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT, VictimProperties
from blindprobe.errors import SpendingLimitReached, VictimError
from blindprobe.responses.response import Response
from blindprobe.seeding import hash_image

PROBE_BUDGET = 16
_RESPONSE_CACHE_SIZE = 64
_MIN_CONTROL_BUDGET = 100


def compute_max_query_count(attack_count: int, budget: int, *, uses_initial_image: bool, is_stochastic: bool) -> int:
    """Return the worst-case query count of `attack_count` attacks on one image, excluding retries."""
    repeat_count = STOCHASTIC_REPEAT_COUNT if is_stochastic else 1
    clean_query_count, check_count = 1 + uses_initial_image, 2
    return attack_count * (budget + check_count * repeat_count) + clean_query_count * repeat_count


def get_control_budget(budget: int) -> int:
    """Return the query limit of the positive control's unconstrained attack, for a run with this `budget`."""
    return max(budget, _MIN_CONTROL_BUDGET)


class QueryCounter:
    """The thread-safe count of all images that a run has sent, with its optional cap."""

    def __init__(self, file: BinaryIO, sent_count: int, cap: int | None, external_sent_count: int = 0) -> None:
        """`file` must be unbuffered.

        The count is written to it on every change, so that it survives a killed process.
        """
        self._file, self._lock = file, threading.Lock()
        self.sent_count, self.cap = sent_count, cap
        self._external_sent_count = external_sent_count  # Number of images that other runs have charged to the same cap
        self._write_sent_count()
        file.truncate()

    @property
    def remaining_query_count(self) -> float:
        return math.inf if self.cap is None else self.cap - self._external_sent_count - self.sent_count

    def charge_queries(self, query_count: int) -> None:
        """Add `query_count` images that are about to be sent.

        Raises `SpendingLimitReached` if that would exceed the cap.
        """
        with self._lock:
            if query_count > self.remaining_query_count:
                raise self.create_cap_error(query_count)
            self.sent_count += query_count
            self._write_sent_count()
            if query_count < 0:
                # A negative count refunds a worker's unused prepaid queries, which may shorten the file.
                self._file.truncate()

    def _write_sent_count(self) -> None:
        self._file.seek(0)
        self._file.write(b"%d\n" % self.sent_count)

    def create_cap_error(self, required_query_count: int) -> SpendingLimitReached:
        return SpendingLimitReached(
            f"the cap of {self.cap:,} queries leaves {max(self.remaining_query_count, 0):,}, "
            "but continuing may require "
            f"{required_query_count:,}; raise the cap and run the same command again"
        )


class TrialCounter:
    """Sends one trial's queries through `channel`, enforces its `budget`, and caches recent responses."""

    def __init__(self, budget: int, channel: QueryChannel, log: AttackLog) -> None:
        self._budget, self._channel, self._log = budget, channel, log
        self.is_direct = channel.is_direct
        self._uncharged_query_count = 0
        self._cache: dict[bytes, Response] = {}

    @property
    def used_query_count(self) -> int:
        return self._log.spent

    @property
    def remaining_query_count(self) -> int:
        return self._budget - self._log.spent

    def charge_queries(self, query_count: int) -> None:
        self._log.spent += query_count

    def cache_response(self, image: Array, response: Response) -> None:
        self._cache[hash_image(image)] = response

    def is_response_cached(self, digest: bytes) -> bool:
        return digest in self._cache

    def record_response(self, digest: bytes, response: Response) -> int:
        """Count and cache the `response` to an image sent by the fast path. Return the remaining budget."""
        self._log.spent += 1
        self._cache[digest] = response
        self._evict_oldest_responses()
        return self._budget - self._log.spent

    def query_images(self, images: Sequence[Array], properties: VictimProperties) -> QueryCoroutine[list[Response]]:
        """Return the responses to `images`, or to the longest prefix of them that the remaining budget covers."""
        digests = list(map(hash_image, images))
        cache, remaining_count = self._cache, self.remaining_query_count
        if properties.is_stochastic:
            images = images[:remaining_count]
            digests = new_digests = digests[:remaining_count]
        elif len(digests) <= remaining_count and len(set(digests)) == len(digests) and cache.keys().isdisjoint(digests):
            new_digests = digests  # the common case: no duplicates and no cache hits
        else:
            digests, uncached_images = self._truncate_to_budget(images, digests)
            images, new_digests = list(uncached_images.values()), list(uncached_images)
        results = yield from self._channel.query_images(images, new_digests, is_unbatched=properties.is_batch_dependent)
        responses = self._charge_responses(results)
        cache.update(zip(new_digests, responses, strict=True))
        if new_digests is not digests:
            responses = [cache[digest] for digest in digests]
        self._evict_oldest_responses()
        return responses

    def query_image_uncached(self, image: Array, query_count: int) -> QueryCoroutine[list[Response]]:
        """Query `image` `query_count` times, unbatched and bypassing the cache.

        `try_charge_checks` charges for it later.
        """
        self._uncharged_query_count += query_count
        return unwrap_responses(
            (
                yield from self._channel.query_images(
                    [image] * query_count, [hash_image(image)] * query_count, is_unbatched=True
                )
            )
        )

    def query_image_live(self, image: Array, query_count: int) -> QueryCoroutine[list[Response]]:
        """Like `query_image_uncached`, but also bypass the journal, so that the response is from the current victim."""
        self._uncharged_query_count += query_count
        return unwrap_responses((yield from self._channel.query_images([image] * query_count, None, is_unbatched=True)))

    def try_charge_checks(self) -> bool:
        """Charge the budget for the uncharged checks. Return False, charging nothing, if it cannot cover them."""
        check_query_count, self._uncharged_query_count = self._uncharged_query_count, 0
        if check_query_count > self.remaining_query_count:
            return False
        self.charge_queries(check_query_count)
        return True

    def _evict_oldest_responses(self) -> None:
        cache = self._cache
        while len(cache) > _RESPONSE_CACHE_SIZE:
            del cache[next(iter(cache))]

    def _truncate_to_budget(
        self, images: Sequence[Array], digests: list[bytes]
    ) -> tuple[list[bytes], dict[bytes, Array]]:
        """Return the prefix of `digests` that the budget covers, and the uncached images in that prefix by digest."""
        uncached_images: dict[bytes, Array] = {}
        for index, digest in enumerate(digests):
            if digest not in self._cache and digest not in uncached_images:
                if len(uncached_images) == self.remaining_query_count:
                    return digests[:index], uncached_images
                uncached_images[digest] = images[index]
        return digests, uncached_images

    def _charge_responses(self, results: list[QueryResult]) -> list[Response]:
        """Charge for each response in `results` and return them.

        Responses are charged even if another result failed.
        """
        try:
            responses = unwrap_responses(results)
        except VictimError:
            self.charge_queries(sum(isinstance(result, Response) for result in results))
            raise
        self._log.spent += len(responses)
        return responses


def unwrap_responses(results: list[QueryResult]) -> list[Response]:
    """Return `results` as responses. Raises the first `VictimError` among them."""
    responses = []
    for result in results:
        if isinstance(result, VictimError):
            raise result
        responses.append(result)
    return responses
