"""The rate limiter, with a simulated clock."""

import random
from itertools import pairwise

import pytest

from blindprobe.engine.rate_limiter import RateLimiter


class MockClock:
    now = 0.0

    def wait(self, seconds):
        self.now += seconds + 1e-9
        return False


def simulate_client(is_accepted, duration_seconds, max_rate=None):
    """Simulate up to 200 requests per second. Return the accepted requests' times and the throttled count."""
    clock, accepted_times, throttled_count = MockClock(), [], 0
    rate_limiter = RateLimiter(max_rate, clock, lambda: clock.now)
    while (send_time := rate_limiter.acquire_permit()) < duration_seconds:
        if is_accepted(send_time):
            accepted_times.append(send_time)
            rate_limiter.record_acceptance(send_time)
        else:
            throttled_count += 1
            rate_limiter.record_throttling(send_time, 1)
        clock.now += 0.005
    return accepted_times, throttled_count


def build_quota_predicate(max_requests, window_seconds):
    counts_by_window = {}

    def is_accepted(current_time):
        counts_by_window[current_time // window_seconds] = counts_by_window.get(current_time // window_seconds, 0) + 1
        return counts_by_window[current_time // window_seconds] <= max_requests

    return is_accepted


def test_max_rate_is_never_exceeded():
    accepted_times, _ = simulate_client(lambda _: True, 60, max_rate=10)
    assert len(accepted_times) == pytest.approx(600, abs=1)
    assert min(next_time - previous_time for previous_time, next_time in pairwise(accepted_times)) >= 0.0999


@pytest.mark.parametrize(("throttle_probability", "min_rate_fraction"), [(0.033, 0.95), (0.1, 0.6)])
def test_sporadic_throttling_does_not_collapse_rate(throttle_probability, min_rate_fraction):
    rng = random.Random(0)
    accepted_times, _ = simulate_client(lambda _: rng.random() > throttle_probability, 100)
    assert len(accepted_times) > min_rate_fraction * 200 * 100


@pytest.mark.parametrize(("max_requests", "window_seconds"), [(2, 1), (20, 1), (100, 1), (1800, 60)])
def test_rate_converges_to_service_limit(max_requests, window_seconds):
    accepted_times, throttled_count = simulate_client(build_quota_predicate(max_requests, window_seconds), 600)
    assert len(accepted_times) > 0.5 * 600 * max_requests / window_seconds
    assert throttled_count < 0.25 * (throttled_count + len(accepted_times))


def test_rate_recovers_after_throttling_ends():
    accepted_times, _ = simulate_client(lambda current_time: current_time > 60, 200)
    assert sum(time > 190 for time in accepted_times) > 1900
